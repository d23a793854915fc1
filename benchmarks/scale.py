"""Groups, LOF, the audit, calibration and fine-tuning's reads at full size, on generated embeddings on disk.

    python -m benchmarks.scale {webvision,clothing1m} EMPTY_FOLDER [--fraction 0.1] [--stages NAME ...]

It runs under torchrun too. Memory is anonymous memory; the page cache of mapped files is not counted.
"""

import argparse
import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.generated import long_tailed, write_embeddings, write_names
from benchmarks.rehearsal.meter import anonymous_bytes
from rcal_dist.config import load_config
from rcal_dist.console import say
from rcal_dist.data.dataset import SKIPPED, write_dataset
from rcal_dist.data.loading.sampler import Sampler
from rcal_dist.distributed import process
from rcal_dist.distributed.world import join
from rcal_dist.job.job import Job
from rcal_dist.job.results import sampled_features, stored_audit, stored_embeddings, stored_groups
from rcal_dist.method.quality import THUMBNAIL
from rcal_dist.pipeline.audit_tables import score_against_truth
from rcal_dist.pipeline.plan import STAGES
from rcal_dist.storage.layout import EMBEDDINGS_FILE, QUALITY_FILE
from rcal_dist.storage.quality_file import Quality
from rcal_dist.tasks.supervision import Draws

DIM, TEXT_DIM = 2048, 768
AFTER_GROUPS = "lof", "audit", "calibrate"
SHAPES = {
    "webvision": long_tailed(2_400_000, 1000, 30),
    "clothing1m": np.array([88_588] * 10 + [50_000, 25_000, 20_144, 18_976]),
}


@contextlib.contextmanager
def watched(title: str, job: Job) -> Iterator[None]:
    process.return_freed_memory()  # As a run does before each stage.
    peak, done, started = 0, threading.Event(), time.perf_counter()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, anonymous_bytes(psutil.Process()))

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    gigabytes, seconds = max(job.world.all_gather_object(peak)) / 1e9, time.perf_counter() - started
    job.metrics.log(title, 0, {"seconds": seconds})
    say(f"== {title}: {seconds:,.0f} s, at most {gigabytes:.2f} GB a rank")


def generate(folder: Path, counts: np.ndarray, with_names: bool) -> None:
    """Embeddings of both models, and a dataset that has labels but no images."""
    labels, truth = write_embeddings(folder / "embed" / EMBEDDINGS_FILE, counts, DIM)
    if with_names:
        write_names(folder, truth, TEXT_DIM)
    ids = np.arange(len(labels))
    plain = np.zeros(len(ids), np.uint8), np.full((len(ids), 2), 256, np.int32)
    thumbnails = np.random.default_rng(0).integers(256, size=(len(ids), THUMBNAIL**2), dtype=np.uint8)
    Quality(*plain, thumbnails).save(folder / "quality" / QUALITY_FILE)
    columns = {
        "shard": ids // 1000,
        "offset": ids,
        "size": ids * 0,
        "hash": ids,
        "label": labels,
        "truth": truth,
    }
    samples = pa.table(columns | {"key": pa.array(ids).cast(pa.string())})
    write_dataset(
        folder / "dataset", samples, SKIPPED.empty_table(), [str(k) for k in range(len(counts))], [], ""
    )


def main(shape: str, folder: Path, fraction: float, stages: list[str]) -> None:
    settings = ["finetune.freeze_backbone=true", "parts.calibration=true", "text.enabled=true"]
    config = load_config({"data.train": folder / "dataset", "out": folder}, settings)
    process.keep_freed_memory()
    with join(config.runtime) as world:
        world.on_main(
            lambda: generate(folder, np.rint(fraction * SHAPES[shape]).astype(int), "audit" in stages)
        )
        job = Job(config, world)
        with watched("neighbors", job):
            STAGES["neighbors"].run(job, folder / "neighbors")
        say(f"== {len(job.train):,} rows are in {len(np.unique(stored_groups(job).group)):,} groups")
        if not stages:
            return
        with watched(f"{len(job.train):,} × {DIM:,} in all", job):
            for name in (name for name in AFTER_GROUPS if name in stages):
                with watched(name, job):
                    STAGES[name].run(job, folder / name)
                    world.barrier()
        if "audit" in stages:
            say(str(score_against_truth(stored_audit(job), job.train.labels, job.train.column("truth"))))
        if "calibrate" not in stages:
            return
        with watched("1,000 fine-tuning batches", job):
            sampler, random = Sampler(job.train.column("shard"), 128, seed=0), np.random.default_rng(0)
            even = np.full(len(job.train.classes), 1 / len(job.train.classes))
            draw = Draws(None, stored_embeddings(job), sampled_features(job), even)
            for step in range(1000):
                draw(sampler.ids(step), slice(0, None), random)
    for name in "embed", "text", "lof", "audit", "calibrate":
        stored = sum(file.stat().st_size for file in (folder / name).glob("*.*"))
        say(f"== {name} stores {stored / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fraction", type=float, default=1)
    parser.add_argument(
        "--stages", nargs="*", choices=AFTER_GROUPS, default=AFTER_GROUPS, help="after the groups"
    )
    main(**vars(parser.parse_args()))
