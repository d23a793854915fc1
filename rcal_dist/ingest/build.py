"""Build a dataset a shard at a time: in parallel, resumably, and within a failure budget."""

import multiprocessing
import shutil
import signal
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rcal_dist.console import Progress
from rcal_dist.data.dataset import PARTS, SKIPPED, UNKNOWN, owned
from rcal_dist.distributed.cores import cores
from rcal_dist.distributed.workers import worker_context
from rcal_dist.errors import OptionError, Stopped, UserError
from rcal_dist.storage import atomic

MAX_FAILURES = 0.5
SEEN_BEFORE_GIVING_UP = 2000
# Reasons for leaving an image out that are the user's wish, and no failure.
NOT_LISTED = "its label is not in --classes"
ALREADY_THERE = "already in the dataset"
OTHER_FIELD = "not the field that --image chose"
WISHED = NOT_LISTED, ALREADY_THERE, OTHER_FIELD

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
        "group": pa.uint64(),
    }
)

Row = dict[str, Any]
Job = Callable[[], list[Row]]


@contextmanager
def building(folder: Path) -> Iterator[None]:
    """Keep other writers out of a dataset folder. Finished parts stay there until the block succeeds."""
    with atomic.locked(folder / PARTS / "lock", wait=False) as held, ExitStack() as undo:
        if not held:
            raise UserError(f"Another command is writing {folder}.")
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _stop))
        owned(folder).record({})
        try:
            yield
        finally:
            atomic.remove_leftovers(folder / "shards")
        shutil.rmtree(folder / PARTS)


def keep_parts(folder: Path, jobs: Collection[str]) -> None:
    """Forget all other finished jobs: their shards are gone, or are about to be written over."""
    for part in (folder / PARTS).glob("*.parquet"):
        if part.stem not in jobs:
            part.unlink()


def remove_other_shards(folder: Path, shards: Collection[str]) -> None:
    """Those of an earlier attempt with other options."""
    files = owned(folder)
    files.remove({name for name in files.digests() if name.startswith("shards/")}.difference(shards))


def run_jobs(
    title: str, folder: Path, jobs: Mapping[str, Job], workers: int | None, max_failures: float
) -> tuple[pa.Table, pa.Table]:
    """Run a job for each shard, unless one of that fingerprint has finished. Returns samples and skips.

    A sample's `row` is its place among all that were tried.
    """
    samples, skipped, failed, seen = [], [], [], 0
    paths = [folder / PARTS / f"{name}.parquet" for name in jobs]
    with _pool(min(workers or cores(), len(jobs))) as pool:
        finished = pool.map(_run_job, jobs.values(), paths)
        with Progress(title, len(jobs), "shards") as progress:
            for shard, path in enumerate(finished):
                part = pq.read_table(path, schema=PART)
                part = part.append_column("row", pa.array(seen + np.arange(len(part))))
                good = part.filter(pc.field("reason").is_null())
                samples.append(good.append_column("shard", pa.repeat(shard, len(good))))
                skipped.append(part.filter(pc.field("reason").is_valid()).select(SKIPPED.names))
                failed += skipped[-1].filter(~pc.field("reason").isin(WISHED)).to_pylist()
                seen += len(part)
                if seen >= SEEN_BEFORE_GIVING_UP or shard == len(jobs) - 1:
                    _check_budget(failed, seen, max_failures)
                progress.note = f"{seen:,} images, {len(failed):,} unusable"
                progress.advance()
    return pa.concat_tables(samples), pa.concat_tables(skipped)


def numbered(samples: pa.Table, numbers: Mapping[str, int]) -> pa.Table:
    """Replace the text in the label and truth columns by class numbers."""
    names, values = pa.array(list(numbers), pa.string()), pa.array(list(numbers.values()), pa.int32())
    for name in "label", "truth":
        column = values.take(pc.index_in(samples[name], names)).fill_null(UNKNOWN)
        samples = samples.drop_columns(name).append_column(name, column)
    return samples.drop_columns("group").append_column("group", samples["group"].fill_null(0))


def _run_job(job: Job, path: Path) -> Path:
    if not path.exists():
        table = pa.Table.from_pylist(job(), PART)
        with atomic.replacing(path) as temporary:
            pq.write_table(table, temporary)
    return path


@contextmanager
def _pool(size: int) -> Iterator[ProcessPoolExecutor]:
    """No worker outlives the block, or this process."""
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(size, worker_context(), _become_worker)
    try:
        yield pool
    except BrokenProcessPool:
        raise OptionError(
            "A worker was killed, perhaps for lack of memory.",
            "The same command resumes; {} sets fewer.",
            "workers",
        ) from None
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _become_worker() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # A broken pool ends its workers by it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _stop(*_: object) -> None:
    raise Stopped("the finished shards are kept")


def _check_budget(failed: list[Row], seen: int, max_failures: float) -> None:
    if not seen:
        raise UserError("No images were found.")
    if len(failed) > max_failures * seen or len(failed) == seen:
        reasons = Counter(row["reason"].partition(":")[0] for row in failed)
        summary = ", ".join(f"{count:,} × {reason}" for reason, count in reasons.most_common(5))
        raise OptionError(
            f"{len(failed):,} of {seen:,} samples are unusable ({summary}), such as {failed[0]['key']}.",
            f"At most {max_failures:.0%} may be; {{}} changes that.",
            "max_failures",
        )
