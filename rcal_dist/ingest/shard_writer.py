"""Write one shard of `rcal pack`, in a worker."""

import io
import json
import tarfile
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rcal_dist.data.dataset import content_hash, owned
from rcal_dist.data.decode import BadImage, decode, suffix_by_content
from rcal_dist.ingest import build
from rcal_dist.ingest.listing import LazyImage, Sample, printable

END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)


class ShardPlan(NamedTuple):
    name: str
    first: int  # Its first sample's place among all.
    samples: list[Sample]
    numbers: list[int]  # Of their classes.


def write_shard(
    folder: Path, plan: ShardPlan, images: list[LazyImage], short_side: int | None, known_hashes: Path
) -> list[build.Row]:
    """`known_hashes` holds, sorted, those of the images that other sources have in shards already."""
    known, rows = np.load(known_hashes, mmap_mode="r"), []
    with owned(folder).writing(plan.name) as temporary, temporary.open("wb") as file:
        entries = zip(plan.samples, images, plan.numbers, strict=True)
        for place, (sample, image, number) in enumerate(entries, plan.first):
            key = printable(sample.key)
            row: build.Row = {"key": key, "label": sample.label, "truth": sample.truth}
            rows.append(row)
            try:
                data = _if_new(stored_bytes(_if_new(image.read(), known), short_side), known)
            except BadImage as error:
                row["reason"] = str(error)
                continue
            suffix = str(suffix_by_content(io.BytesIO(data)))
            fields = {suffix: data, "cls": str(number).encode(), "json": json.dumps({"key": key}).encode()}
            offsets = {
                name: append_member(file, f"{place:09d}.{name}", fields[name]) for name in sorted(fields)
            }
            row |= {"offset": offsets[suffix], "size": len(data), "hash": content_hash(data)}
        file.write(END_OF_TAR)
    return rows


def append_member(file: BinaryIO, name: str, data: bytes) -> int:
    """Add a member to a tar file. Returns the offset of its data, which `TarFile.addfile` does not tell."""
    member = tarfile.TarInfo(name)
    member.size = len(data)
    file.write(member.tobuf(tarfile.USTAR_FORMAT))
    offset = file.tell()
    file.write(data + bytes(-len(data) % tarfile.BLOCKSIZE))
    return offset


def _if_new(data: bytes, known: NDArray[np.uint64]) -> bytes:
    if len(known):
        own = np.uint64(content_hash(data))
        if known[min(int(known.searchsorted(own)), len(known) - 1)] == own:
            raise BadImage(build.ALREADY_THERE)
    return data


def stored_bytes(data: bytes, short_side: int | None) -> bytes:
    """An image that decodes and needs no shrinking is kept as it is."""
    # Asking for one pixel more tells a large image from one that is exactly small enough.
    image = decode(data, least_side=(short_side or 0) + 1)
    if not short_side or min(image.size) <= short_side:
        return data
    width, height = (round(side * short_side / min(image.size)) for side in image.size)
    image.resize((width, height), Image.Resampling.LANCZOS).save(buffer := io.BytesIO(), "jpeg", quality=92)
    return buffer.getvalue()
