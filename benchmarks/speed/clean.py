"""`rcal clean` with splits, on generated runs of two sizes: its time and its peak memory.

python -m benchmarks.speed.clean WORK
"""

import argparse
import io
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import torch
from PIL import Image

from benchmarks.runs import RCAL, print_table
from rcal_dist.cleaning.formats import FORMATS
from rcal_dist.data.dataset import SKIPPED, content_hash, write_dataset
from rcal_dist.ingest.shard_writer import END_OF_TAR, append_member
from rcal_dist.storage import atomic, layout
from rcal_dist.storage.findings_file import save_findings

SIZES, CLASSES, SHARD = (20_000, 200_000), 100, 1000


def write_run(run: Path, count: int) -> None:
    """Each image is one JPEG of 10 kB, made distinct by a number after its end. A tenth is flagged."""
    random, rows = np.random.default_rng(0), []
    Image.fromarray(random.integers(256, size=(128, 128, 3), dtype=np.uint8)).save(
        jpeg := io.BytesIO(), "jpeg"
    )
    run.mkdir(parents=True, exist_ok=True)
    shards = [str(run / f"{shard}.tar") for shard in range(count // SHARD)]
    for shard, path in enumerate(shards):
        with Path(path).open("wb") as file:
            for image in range(shard * SHARD, (shard + 1) * SHARD):
                data, key = jpeg.getvalue() + image.to_bytes(4), f"{image % CLASSES}/{image:09d}.jpg"
                place = {"shard": shard, "offset": append_member(file, key, data), "size": len(data)}
                rows.append(
                    place | {"key": key, "label": image % CLASSES, "truth": -1, "hash": content_hash(data)}
                )
            file.write(END_OF_TAR)
    hashes = pa.array([row.pop("hash") for row in rows], pa.uint64())
    table = pa.Table.from_pylist(rows).append_column("hash", hashes)
    write_dataset(run / "dataset", table, SKIPPED.empty_table(), list(map(str, range(CLASSES))), shards, "")
    score = torch.rand(count, generator=torch.Generator().manual_seed(0))
    found = {"score": score, "outlier": score > 0.9, "group": torch.arange(count) // 2 * 2}
    save_findings(run / "audit" / layout.FINDINGS_FILE, found)
    atomic.write_json(run / layout.CONFIG_FILE, {"data": {"train": str(run / "dataset")}})


def measure(run: Path, kind: str) -> tuple[float, float]:
    """Seconds and GB."""
    out, peak, started = run.with_name("clean"), 0, time.perf_counter()
    with psutil.Popen(
        [*RCAL, "clean", run, out, f"--format={kind}", "--val=0.1"], stdout=subprocess.DEVNULL
    ) as job:
        while job.poll() is None:
            peak = max(peak, job.memory_info().rss)
            time.sleep(0.02)
    seconds = time.perf_counter() - started
    assert job.returncode == 0
    shutil.rmtree(out)
    return seconds, peak / 1e9


def rows(work: Path) -> Iterator[list[object]]:
    runs = [work.absolute() / f"clean-{count}" for count in SIZES]
    for run, count in zip(runs, SIZES, strict=True):
        if not (run / layout.CONFIG_FILE).exists():
            write_run(run, count)
    for kind in FORMATS:
        (small, least), (large, most) = (measure(run, kind) for run in runs)
        yield [
            kind,
            f"{small:.1f} s",
            f"{large:.1f} s",
            f"{large / small:.1f}×",
            f"{least:.2f} GB",
            f"{most:.2f} GB",
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    sizes = [f"{count:,} images" for count in SIZES]
    print_table(
        ["Format", *sizes, "Ratio", *(f"Memory, {each}" for each in sizes)], rows(parser.parse_args().work)
    )
