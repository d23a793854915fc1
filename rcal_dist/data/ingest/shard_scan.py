"""Pair the images in one foreign shard with their labels. Only images, text and JSON are ever parsed."""

import itertools
import json
import posixpath
from collections import Counter
from pathlib import Path
from tarfile import TarInfo
from typing import Any, BinaryIO

from rcal_dist.data.dataset import content_hash
from rcal_dist.data.decode import BadImage, check_size, decode, is_image_name
from rcal_dist.data.ingest import tars
from rcal_dist.data.ingest.build import Row
from rcal_dist.errors import UserError, some_of

MEMBERS_SAMPLED = 3000
MAX_LABEL_BYTES = 2**20
USUAL_FIELDS = ("cls", "json.label", "txt")


def choose_label_field(path: Path, name: str, wanted: str | None) -> str | None:
    """`cls`, `txt` or `json.FIELD`: the wanted field, or else a usual one. None for an empty shard."""
    fields: set[str] = set()
    with path.open("rb") as file:
        for count, member in enumerate(tars.members(path, name)):
            suffix = _suffix(member.name)
            fields.add(suffix)
            if suffix == "json" and count < MEMBERS_SAMPLED and member.size <= MAX_LABEL_BYTES:
                fields.update(_json_fields(_read(file, member)))
    if not fields:
        return None
    choices = (f"json.{wanted}", wanted.lstrip(".")) if wanted else USUAL_FIELDS
    usable = [field for field in choices if field in fields and field.startswith(("cls", "txt", "json."))]
    if wanted in ("cls", "txt") and wanted in usable:
        usable = [wanted]
    if not any(is_image_name(f"x.{field}") for field in fields):
        problem = "has no images"
    elif not usable:
        problem = f"has no label field {wanted!r}" if wanted else "has no label; name its field with --label"
    else:
        return usable[0]
    raise UserError(f"{name} {problem}. Its fields are: {some_of(sorted(fields), 30)}.")


def scan_shard(path: Path, name: str, field: str) -> list[Row]:
    """A row for each image, and for each label without one. A sample's members need not be adjacent."""
    members = list(tars.members(path, name))
    repeats = Counter(member.name for member in members)
    label_suffix = field.partition(".")[0]
    labels = {_stem(member.name): member for member in members if _suffix(member.name) == label_suffix}
    unused = {stem for stem in labels if not posixpath.basename(stem).startswith(".")}
    rows = []
    with path.open("rb") as file:
        for image in (member for member in members if is_image_name(member.name)):
            row: Row = {"key": image.name, "offset": image.offset_data}
            # `a.1.jpg` takes `a.1.cls`, or else the `a.cls` of WebDataset's own grouping.
            folder, base = posixpath.split(image.name)
            stems = (_stem(image.name), posixpath.join(folder, base.partition(".")[0]))
            label = next((labels[stem] for stem in stems if stem in labels), None)
            try:
                if label is None:
                    raise BadImage("no label")
                unused.discard(_stem(label.name))
                if repeats[image.name] > 1 or repeats[label.name] > 1:
                    raise BadImage("its name appears twice in the shard")
                row["label"] = _label(file, label, field)
                check_size(image.size)
                data = _read(file, image)
                decode(data, least_side=1)
                row |= {"size": image.size, "hash": content_hash(data)}
            except BadImage as error:
                row["reason"] = f"{error}: in {posixpath.basename(name)}"
            rows.append(row)
    orphans = ({"key": labels[stem].name, "reason": "no image"} for stem in sorted(unused))
    return list(itertools.chain(rows, orphans))


def _label(file: BinaryIO, member: TarInfo, field: str) -> str:
    if member.size > MAX_LABEL_BYTES:
        raise BadImage(f"label member larger than the limit of {MAX_LABEL_BYTES >> 20} MiB")
    data = _read(file, member)
    value = _json_fields(data).get(field) if "." in field else data.decode("utf-8-sig", errors="replace")
    if isinstance(value, float) and value.is_integer():  # pandas turns integers into floats beside a gap.
        value = int(value)
    text = str(value).strip() if isinstance(value, str | int) else ""
    if not text:
        raise BadImage("no label")
    if (field == "cls" or isinstance(value, int)) and text.startswith("-") and text[1:].isdecimal():
        raise BadImage("negative label")
    return text


def _json_fields(data: bytes) -> dict[str, Any]:
    def leaves(prefix: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            return {prefix: value}
        return {k: v for name, inner in value.items() for k, v in leaves(f"{prefix}.{name}", inner).items()}

    try:
        return leaves("json", json.loads(data))
    except (ValueError, RecursionError):
        return {}


def _read(file: BinaryIO, member: TarInfo) -> bytes:
    file.seek(member.offset_data)
    return file.read(member.size)


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _suffix(name: str) -> str:
    return name.rpartition(".")[2].lower()
