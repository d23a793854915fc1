"""Build a dataset a shard at a time: in parallel, resumably, and within a failure budget."""

import multiprocessing
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rcal_dist import atomic
from rcal_dist.console import Progress, warn
from rcal_dist.data.dataset import PARTS, SKIPPED, UNKNOWN, owned
from rcal_dist.errors import UserError

MAX_FAILURES = 0.5
SEEN_BEFORE_GIVING_UP = 2000

# A row for each sample that was tried. One with a reason was skipped.
PART = pa.schema(
    {
        "key": pa.string(),
        "reason": pa.string(),
        "offset": pa.int64(),
        "size": pa.int32(),
        "hash": pa.uint64(),
        "label": pa.string(),
        "truth": pa.string(),
        "verified": pa.bool_(),
    }
)

Row = dict[str, Any]
Job = Callable[[], list[Row]]


@contextmanager
def building(folder: Path) -> Iterator[None]:
    """Keep other writers out of a dataset folder. Finished parts stay there until the block succeeds."""
    with atomic.locked(folder / PARTS / "lock", wait=False) as held:
        if not held:
            raise UserError(f"Another command is writing {folder}.")
        owned(folder).record({})
        yield
        atomic.remove_leftovers(folder / "shards")
        shutil.rmtree(folder / PARTS)


def run_jobs(
    title: str, folder: Path, jobs: Mapping[str, Job], workers: int | None, max_failures: float
) -> tuple[pa.Table, pa.Table]:
    """Run a job for each shard, unless one of that fingerprint has finished. Returns samples and skips."""
    samples, skipped = [], []
    reasons: Counter[str] = Counter()
    seen = 0
    workers = min(workers or os.cpu_count() or 1, len(jobs))
    pool = ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("fork"))
    try:
        paths = [folder / PARTS / f"{name}.parquet" for name in jobs]
        finished = pool.map(_run_job, jobs.values(), paths)
        with Progress(title, len(jobs), "shards") as progress:
            for shard, path in enumerate(finished):
                part = pq.read_table(path, schema=PART)
                good = part.filter(pc.field("reason").is_null())
                samples.append(good.append_column("shard", pa.repeat(shard, len(good))))
                skipped.append(part.filter(pc.field("reason").is_valid()).select(SKIPPED.names))
                reasons.update(reason.partition(":")[0] for reason in skipped[-1]["reason"].to_pylist())
                seen += len(part)
                if seen >= SEEN_BEFORE_GIVING_UP or shard == len(jobs) - 1:
                    _check_budget(reasons, seen, max_failures, skipped)
                progress.note = f"{seen - reasons.total():,} images, {reasons.total():,} skipped"
                progress.advance()
    finally:
        pool.shutdown(cancel_futures=True)
    if reasons:
        warn(f"Skipped {_summary(reasons)}. `rcal inspect` lists them.")
    return pa.concat_tables(samples), pa.concat_tables(skipped)


def numbered(samples: pa.Table, numbers: Mapping[str, int]) -> pa.Table:
    """Replace the text in the label and truth columns by class numbers."""
    names, values = pa.array(list(numbers), pa.string()), pa.array(list(numbers.values()), pa.int32())
    for name in "label", "truth":
        column = values.take(pc.index_in(samples[name], names)).fill_null(UNKNOWN)
        samples = samples.drop_columns(name).append_column(name, column)
    return samples


def _run_job(job: Job, path: Path) -> Path:
    if not path.exists():
        table = pa.Table.from_pylist(job(), PART)
        with atomic.replacing(path) as temporary:
            pq.write_table(table, temporary)
    return path


def _summary(reasons: Counter[str]) -> str:
    return ", ".join(f"{count:,} × {reason}" for reason, count in reasons.most_common(5))


def _check_budget(reasons: Counter[str], seen: int, max_failures: float, skipped: list[pa.Table]) -> None:
    if not seen:
        raise UserError("No images were found.")
    if reasons.total() > max_failures * seen or reasons.total() == seen:
        example = pa.concat_tables(skipped)["key"][0].as_py()
        raise UserError(
            f"{reasons.total():,} of {seen:,} samples are unusable ({_summary(reasons)}), such as {example}. "
            f"The failure budget is {max_failures:.0%}; --max-failures changes it."
        )
