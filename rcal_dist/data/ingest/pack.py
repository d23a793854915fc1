"""`rcal pack`: write a source's images to shuffled WebDataset shards, and index them."""

import io
from functools import partial
from pathlib import Path

import numpy as np
import webdataset
from PIL import Image

from rcal_dist.data.classes import number_classes, refuse_unlisted
from rcal_dist.data.dataset import (
    PARTS,
    UNKNOWN,
    Dataset,
    already_made,
    content_hash,
    fingerprint,
    owned,
    write_dataset,
)
from rcal_dist.data.decode import SUFFIXES, BadImage, decode
from rcal_dist.data.ingest import build, tars
from rcal_dist.data.ingest.listing import Listing, Sample
from rcal_dist.errors import UserError

SHARD_SIZE = 1000


def pack(
    listing: Listing,
    folder: Path,
    *,
    classes: list[str] | None = None,
    drop_unlisted: bool = False,
    shard_size: int = SHARD_SIZE,
    short_side: int | None = None,
    workers: int | None = None,
    max_failures: float = build.MAX_FAILURES,
) -> Dataset:
    samples = listing.samples
    labels = {label for sample in samples for label in (sample.label, sample.truth)}
    names, numbers = number_classes(labels, classes or listing.classes)
    if drop_unlisted:
        samples = [sample for sample in samples if sample.label in numbers]
    else:
        refuse_unlisted(labels, numbers, "Add them, or pass --drop-unlisted to leave their images out.")
    if not samples:
        raise UserError("The source lists no images.")

    shuffled = [samples[row] for row in np.random.default_rng(0).permutation(len(samples))]
    shards: list[str] = []
    jobs = {}
    for start in range(0, len(shuffled), shard_size):
        chosen = shuffled[start : start + shard_size]
        shard_numbers = [numbers.get(sample.label, UNKNOWN) for sample in chosen]
        shards.append(f"shards/{len(shards):06d}.tar")
        versions = [[s.key, s.label, s.truth, s.image.version(), *["verified"] * s.verified] for s in chosen]
        name = fingerprint([start, short_side, shard_numbers, versions])
        jobs[name] = partial(_write_shard, folder, shards[-1], chosen, shard_numbers, start, short_side)
    origin = fingerprint([list(jobs), names])
    if already_made(folder, origin):
        return Dataset(folder)

    with build.building(folder):
        # A shard's file is reused by any plan, so parts of another plan no longer describe it.
        for stale in (folder / PARTS).glob("*.parquet"):
            if stale.stem not in jobs:
                stale.unlink()
        packed, skipped = build.run_jobs("pack", folder, jobs, workers, max_failures)
        return write_dataset(folder, build.numbered(packed, numbers), skipped, names, shards, origin)


def _write_shard(
    folder: Path, name: str, samples: list[Sample], numbers: list[int], first: int, short_side: int | None
) -> list[build.Row]:
    written: dict[str, build.Row] = {}
    rows = []
    with owned(folder).writing(name) as temporary:
        with temporary.open("wb") as file, webdataset.TarWriter(file, mtime=0) as tar:
            for place, (sample, number) in enumerate(zip(samples, numbers, strict=True), first):
                key = sample.key.encode(errors="replace").decode()
                row: build.Row = {
                    "key": key,
                    "label": sample.label,
                    "truth": sample.truth,
                    "verified": sample.verified,
                }
                rows.append(row)
                try:
                    if number == UNKNOWN:
                        raise BadImage("no label")
                    data, suffix = _image_bytes(sample, short_side)
                except BadImage as error:
                    row["reason"] = str(error)
                    continue
                tar.write({"__key__": f"{place:09d}", suffix: data, "cls": number, "json": {"key": key}})
                row["hash"] = content_hash(data)
                written[f"{place:09d}.{suffix}"] = row
        for member in tars.members(temporary, name):
            if member.name in written:
                written[member.name].update(offset=member.offset_data, size=member.size)
    return rows


def _image_bytes(sample: Sample, short_side: int | None) -> tuple[bytes, str]:
    """The bytes to store and their suffix. An image that decodes and needs no shrinking is kept as it is."""
    data, suffix = sample.image.read()
    # Asking for one pixel more tells a large image from one that is exactly small enough.
    image = decode(data, least_side=(short_side or 0) + 1)
    if short_side and min(image.size) > short_side:
        width, height = (round(side * short_side / min(image.size)) for side in image.size)
        image.resize((width, height), Image.Resampling.LANCZOS).save(
            buffer := io.BytesIO(), "jpeg", quality=92
        )
        return buffer.getvalue(), "jpg"
    return data, suffix if suffix in SUFFIXES else "jpg"
