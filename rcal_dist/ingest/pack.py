"""`rcal pack`: write the sources' images to shuffled WebDataset shards, and index them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rcal_dist.data.dataset import (
    PARTS,
    SKIPPED,
    UNKNOWN,
    Dataset,
    already_made,
    content_hash,
    fingerprint,
    group_number,
    named_after,
    write_dataset,
    write_manifest,
)
from rcal_dist.errors import OptionError, UserError
from rcal_dist.ingest import build, merge
from rcal_dist.ingest.listing import Listing, Sample, printable
from rcal_dist.ingest.shard_writer import ShardPlan, write_shard
from rcal_dist.ingest.spool import Spool

SHARD_SIZE = 1000


def pack(
    listings: Sequence[Listing],
    folder: Path,
    *,
    classes: list[str] | None = None,
    drop_unlisted: bool = False,
    shard_size: int = SHARD_SIZE,
    short_side: int | None = None,
    workers: int | None = None,
    max_failures: float = build.MAX_FAILURES,
    name_by_origin: bool = False,
) -> Dataset:
    listings = merge.with_distinct_keys(listings)
    datasets = [listing.dataset for listing in listings if listing.dataset]
    names, numbers = merge.merge_classes(listings, classes, drop_unlisted)
    listed = [sample for listing in listings for sample in listing.samples]
    samples = [sample for sample in listed if sample.label in numbers]
    if not (datasets or (classes and samples) or any(numbers[s.label] != UNKNOWN for s in samples)):
        raise OptionError(
            "The source has no labelled images. Give class folders, or a table. Images without labels can "
            "join others: rcal pack LABELLED UNLABELLED DATASET.",
            "Or name their classes with {}.",
            "classes",
        )
    plans = _plan(samples, numbers, shard_size, short_side)
    verified = np.flatnonzero(
        [s.verified and numbers[s.label] >= 0 for p in plans.values() for s in p.samples]
    )
    groups = np.array([group_number(s.group) for p in plans.values() for s in p.samples], np.uint64)
    agreement = np.array([s.agreement for p in plans.values() for s in p.samples], np.int8)
    marks = [*verified.tolist(), *(content_hash(each.data) for each in (groups, agreement) if each.any())]
    origin = fingerprint([list(plans), names, *(each.labels_digest for each in datasets), *marks])
    folder = named_after(folder, origin) if name_by_origin else folder

    def write(chosen: dict[str, ShardPlan], budget: float) -> tuple[pa.Table, pa.Table]:
        known = folder / PARTS / "known.npy"
        np.save(
            known, np.sort(np.concatenate([np.zeros(0, np.uint64), *(d.column("hash") for d in datasets)]))
        )
        build.keep_parts(folder, {job for job, plan in chosen.items() if (folder / plan.name).exists()})
        spool = Spool([sample for plan in chosen.values() for sample in plan.samples], folder / PARTS)
        jobs = {
            job: partial(write_shard, folder, plan, [spool[s.image] for s in plan.samples], short_side, known)
            for job, plan in chosen.items()
        }
        return build.run_jobs("pack", folder, jobs, workers, budget)

    if already_made(folder, origin):
        dataset = Dataset(folder)
        if lost := {job: plan for job, plan in plans.items() if _is_lost(dataset, plan.name)}:
            with build.building(folder):
                _check_restored(dataset, [plan.name for plan in lost.values()], write(lost, 1)[0])
        now = [dict(listing.description) for listing in listings]
        if name_by_origin and dataset.manifest.get("sources", now) != now:  # The source has moved.
            return write_manifest(folder, dataset.manifest | {"sources": now}, dataset.manifest["shards"])
        return dataset

    with build.building(folder):
        shards, tables, skipped = _shared(datasets, folder, numbers)
        if plans:
            packed, failed = write(plans, max_failures)
            numbers_after = pc.add(packed["shard"], len(shards))
            packed = packed.drop_columns("shard").append_column("shard", numbers_after)
            packed = packed.append_column("verified", pa.array(np.isin(packed["row"], verified)))
            packed = packed.drop_columns("group").append_column("group", pa.array(groups[packed["row"]]))
            packed = packed.append_column("place", pa.array(_shuffled(len(samples))[packed["row"]]))
            packed = packed.append_column("agreement", pa.array(agreement[packed["row"]]))
            tables.append(build.numbered(packed, numbers).select(merge.COLUMNS))
            skipped.append(failed)
        left_out = [pair for listing in listings for pair in listing.skipped]
        left_out += [(sample.key, build.NOT_LISTED) for sample in listed if sample.label not in numbers]
        skipped.append(
            pa.Table.from_pylist([{"key": printable(k), "reason": r} for k, r in left_out], SKIPPED)
        )
        shards += [plan.name for plan in plans.values()]
        build.remove_other_shards(folder, shards)
        rows, sources = pa.concat_tables(tables), [listing.description for listing in listings]
        return write_dataset(folder, rows, pa.concat_tables(skipped), names, shards, origin, sources)


def _shuffled(count: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).permutation(count)


def _plan(
    samples: list[Sample], numbers: dict[str, int], size: int, short_side: int | None
) -> dict[str, ShardPlan]:
    """By a fingerprint of all that decides a shard's bytes."""
    shuffled = [samples[row] for row in _shuffled(len(samples))]
    plans = {}
    for first in range(0, len(shuffled), size):
        chosen = shuffled[first : first + size]
        plan = ShardPlan(f"shards/{first // size:06d}.tar", first, chosen, [numbers[s.label] for s in chosen])
        versions = [[s.key, s.label, s.truth, s.image.version()] for s in chosen]
        plans[fingerprint([first, short_side, plan.numbers, versions])] = plan
    return plans


def _shared(
    datasets: list[Dataset], folder: Path, numbers: dict[str, int]
) -> tuple[list[str], list[pa.Table], list[pa.Table]]:
    """Their shards, rows and skipped files. The first dataset that holds an image gives its label."""
    shards: list[str] = []
    tables, skipped, seen = [], [], np.zeros(0, np.uint64)
    for dataset in datasets:
        rows = merge.shared_rows(dataset, numbers, len(shards))
        unlisted, repeated = rows["label"].to_numpy() == merge.UNLISTED, np.isin(dataset.column("hash"), seen)
        reasons = pa.array(np.select([unlisted, repeated], [build.NOT_LISTED, build.ALREADY_THERE], ""))
        tables.append(rows.filter(~(unlisted | repeated)))
        skipped += [
            dataset.skipped(),
            pa.table([rows["key"], reasons], schema=SKIPPED).filter(unlisted | repeated),
        ]
        shards += dataset.shards_from(folder)
        seen = np.concatenate([seen, dataset.column("hash")])
    return shards, tables, skipped


def _is_lost(dataset: Dataset, shard: str) -> bool:
    """Missing, or cut short."""
    path, rows = dataset.folder / shard, dataset.column("shard") == dataset.manifest["shards"].index(shard)
    end = (dataset.column("offset")[rows] + dataset.column("size")[rows]).max(initial=0)
    return not path.exists() or path.stat().st_size < end


def _check_restored(dataset: Dataset, shards: list[str], written: pa.Table) -> None:
    ids = np.isin(dataset.column("shard"), [dataset.manifest["shards"].index(shard) for shard in shards])
    if not all(np.array_equal(dataset.column(name)[ids], written[name]) for name in ("offset", "hash")):
        raise UserError(
            f"The lost shards of {dataset.folder} cannot be made as they were. Pack into a new folder."
        )
