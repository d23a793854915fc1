"""Pair the images in one foreign shard with their labels. Only images, text and JSON are ever parsed."""

import io
import json
import posixpath
from collections import Counter, defaultdict
from pathlib import Path
from tarfile import TarInfo
from typing import Any, BinaryIO, NamedTuple

from rcal_dist.data.dataset import content_hash, group_number
from rcal_dist.data.decode import MAX_BYTES, BadImage, check_size, decode, is_image_name, suffix_by_content
from rcal_dist.errors import OptionError, some_of
from rcal_dist.ingest import tars
from rcal_dist.ingest.build import OTHER_FIELD, Row

MEMBERS_SAMPLED = 3000
MAX_LABEL_BYTES = 2**20
LABEL_SUFFIXES = ("cls", "txt", "json")


class LabelField(NamedTuple):
    member: str  # How its name ends, as in `cls` or `output.cls`.
    within: str = ""  # The field of a JSON member.

    def __str__(self) -> str:
        return ".".join(filter(None, self))


USUAL_FIELDS = LabelField("cls"), LabelField("json", "label"), LabelField("txt")


def choose_field(path: Path, name: str, option: str, wanted: str | None, needed: bool) -> LabelField | None:
    """The field that this option wants, or else a usual one of labels. None for an empty shard."""
    fields: set[LabelField] = set()
    with path.open("rb") as file:
        for count, member in enumerate(tars.members(path, name)):
            endings = {_suffix(member.name)}
            if wanted and wanted.startswith(_field(member.name)):
                endings.add(_field(member.name))
            readable = "json" in endings and count < MEMBERS_SAMPLED and member.size <= MAX_LABEL_BYTES
            inner = _json_fields(_read(file, member)) if readable else {}
            fields |= {LabelField(ending, within) for ending in endings for within in ("", *inner)}
    if not fields:
        return None
    usable = {f for f in fields if f.within or (_suffix(f".{f.member}") in LABEL_SUFFIXES[:2])}
    choices = list(USUAL_FIELDS)
    if wanted:
        choices = [
            *(field for field in usable if str(field) == wanted.lstrip(".")),
            LabelField("json", wanted),
        ]
    if found := next((field for field in choices if field in usable), None):
        return found
    if not (wanted or needed):
        return choices[0]  # No image has it, so all are unlabelled.
    kind = option.removesuffix("_column")
    problem = f"{name} has no {kind} field {wanted!r}." if wanted else f"{name} has no usual label field."
    raise OptionError(
        f"{problem} Its fields are: {some_of(sorted(map(str, fields)), 30)}.",
        "Name one with {}. For an archive of class folders, use `rcal pack`.",
        option,
    )


def scan_shard(
    path: Path, name: str, field: LabelField, image_field: str | None, group_field: LabelField | None
) -> list[Row]:
    """A row for each image, and for each member of a sample without one. Members need not be adjacent."""
    members = [m for m in tars.members(path, name) if not posixpath.basename(m.name).startswith(".")]
    repeats, rows = Counter(member.name for member in members), []
    with path.open("rb") as file:
        images = [member for member in members if _is_image(file, member)]
        pairs = _pair(name, images, members, field)
        groups = dict(_pair(name, images, members, group_field)) if group_field else {}
        chosen = _choose_images(name, pairs, image_field)
        for image, label in pairs:
            row: Row = {"key": image.name, "offset": image.offset_data}
            try:
                if repeats[image.name] > 1 or (label and repeats[label.name] > 1):
                    raise BadImage("its name appears twice in the shard")
                if image.name in chosen:
                    row["label"] = _label(file, label, field) if label else ""
                    if group_field and (member := groups[image]):
                        row["group"] = group_number(_label(file, member, group_field))
                    check_size(image.size)
                    decode(data := _read(file, image), least_side=1)
                    row |= {"size": image.size, "hash": content_hash(data)}
                else:
                    row["reason"] = OTHER_FIELD
            except BadImage as error:
                row["reason"] = f"{error}: in {posixpath.basename(name)}"
            rows.append(row)
    with_image = {_key(image.name) for image in images}
    strays = {_key(member.name): member.name for member in members if _key(member.name) not in with_image}
    return rows + [{"key": stray, "reason": "no image"} for stray in sorted(strays.values())]


def _pair(
    shard: str, images: list[TarInfo], members: list[TarInfo], field: LabelField
) -> list[tuple[TarInfo, TarInfo | None]]:
    """`a.1.jpg` takes `a.1.cls`, or else a label of its WebDataset sample: `a.cls`, or `a.output.cls`."""
    labels = [member for member in members if member.name.lower().endswith(f".{field.member}")]
    by_stem, stems = {_stem(label.name): label for label in labels}, {_stem(image.name) for image in images}
    unclaimed = defaultdict(list)
    for stem, label in by_stem.items():
        if stem not in stems:
            unclaimed[_key(label.name)].append(label)
    pairs = []
    for image in images:
        own = by_stem.get(_stem(image.name)) or by_stem.get(_key(image.name))
        others = unclaimed[_key(image.name)]
        if not own and len(others) > 1:
            endings = some_of(_field(label.name) for label in others)
            raise OptionError(
                f"In {shard}, {image.name} has several labels: {endings}.", "Choose with {}.", "label"
            )
        pairs.append((image, own or next(iter(others), None)))
    return pairs


def _choose_images(shard: str, pairs: list[tuple[TarInfo, TarInfo | None]], wanted: str | None) -> set[str]:
    """Images under one label may be a photograph and its mask."""
    if wanted:
        fields = {field.lstrip(".") for field in wanted.lower().split("+")}
        if (chosen := {image.name for image, _ in pairs if _field(image.name) in fields}) or not pairs:
            return chosen
        found = some_of(sorted({_field(image.name) for image, _ in pairs}))
        raise OptionError(f"{shard} has no image field {wanted!r}, but {found}.", "Choose with {}.", "image")
    sharing = defaultdict(set)
    for image, label in pairs:
        sharing[label.name if label else image.name].add(_field(image.name))
    for label_name, fields in sharing.items():
        if len(fields) > 1:
            raise OptionError(
                f"In {shard}, {label_name} labels several images: {some_of(sorted(fields))}.",
                "Choose one with {}, or take several as A+B.",
                "image",
            )
    return {image.name for image, _ in pairs}


def _is_image(file: BinaryIO, member: TarInfo) -> bool:
    if is_image_name(member.name) or _suffix(member.name) in LABEL_SUFFIXES or member.size > MAX_BYTES:
        return is_image_name(member.name)
    return bool(suffix_by_content(io.BytesIO(_read(file, member))))


def _label(file: BinaryIO, member: TarInfo, field: LabelField) -> str:
    if member.size > MAX_LABEL_BYTES:
        raise BadImage(f"label member larger than the limit of {MAX_LABEL_BYTES >> 20} MiB")
    try:
        content = _read(file, member).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadImage("its label is not UTF-8 text") from None
    value = _json_fields(content).get(field.within) if field.within else content
    if isinstance(value, list):
        raise BadImage("its label is a list")
    if isinstance(value, float) and value.is_integer():  # pandas turns integers into floats beside a gap.
        value = int(value)
    text = str(value).strip() if isinstance(value, str | int) else ""
    is_number = field.member.endswith("cls") or isinstance(value, int)
    return "" if is_number and text.startswith("-") and text[1:].isdecimal() else text


def _json_fields(data: bytes | str) -> dict[str, Any]:
    def leaves(prefix: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            return {prefix[1:]: value}
        return {k: v for name, inner in value.items() for k, v in leaves(f"{prefix}.{name}", inner).items()}

    try:
        return leaves("", json.loads(data))
    except (ValueError, RecursionError):
        return {}


def _read(file: BinaryIO, member: TarInfo) -> bytes:
    file.seek(member.offset_data)
    return file.read(member.size)


def _key(name: str) -> str:
    """WebDataset's: a name up to its first dot. The rest is the field."""
    folder, base = posixpath.split(name)
    return posixpath.join(folder, base.partition(".")[0])


def _field(name: str) -> str:
    return posixpath.basename(name).partition(".")[2].lower()


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def _suffix(name: str) -> str:
    return posixpath.basename(name).rpartition(".")[2].lower() if "." in posixpath.basename(name) else ""
