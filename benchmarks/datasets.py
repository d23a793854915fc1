"""How opening an index and packing images grow with their size.

python -m benchmarks.datasets
"""

import contextlib
import io
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from rcal_dist.config.schema import Data
from rcal_dist.data.dataset import SKIPPED, Dataset, write_dataset
from rcal_dist.data.loading.reader import open_reader
from rcal_dist.data.loading.sampler import Sampler
from rcal_dist.data.transforms.central import View
from rcal_dist.ingest.pack import pack
from rcal_dist.ingest.sources import list_sources

ROWS, FEW_IMAGES = 2_400_000, 2000


def write_images(folder: Path, count: int) -> Path:
    random = np.random.default_rng(0)
    for number in range(count):
        encoded = io.BytesIO()
        Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((256, 256)).save(
            encoded, "jpeg"
        )
        path = folder / str(number % 10) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded.getvalue())
    return folder


def write_parquet(images: Path, path: Path) -> Path:
    """As the Hub writes it: 100 images a row group."""
    files = sorted(images.glob("*/*.jpg"))
    schema = pa.schema(
        {"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "label": pa.string()}
    )
    with pq.ParquetWriter(path, schema) as writer:
        for group in (files[start : start + 100] for start in range(0, len(files), 100)):
            cells = [{"bytes": file.read_bytes(), "path": file.name} for file in group]
            writer.write_table(pa.table([cells, [file.parent.name for file in group]], schema=schema))
    return path


def megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1000


def packing(source: Path, folder: Path) -> tuple[float, float]:
    """Seconds, and the peak megabytes beyond imports of the command or of any worker."""
    before, started, workers = megabytes("VmRSS:"), time.perf_counter(), [0.0]
    with ThreadPoolExecutor(1) as thread:
        packed = thread.submit(lambda: pack(list_sources([source]), folder))
        while not wait([packed], timeout=0.1).done:
            with contextlib.suppress(psutil.NoSuchProcess):
                workers += [p.memory_info().rss / 1e6 for p in psutil.Process().children(recursive=True)]
        packed.result()
    return time.perf_counter() - started, max(megabytes("VmHWM:"), *workers) - before


def afresh(measure: Callable[..., tuple[float, float]], *arguments: Path) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(measure, *arguments).result()


def enlarge(small: Dataset, folder: Path) -> None:
    """An index of WebVision's length, whose shards are the small dataset's, listed over and over."""
    ids = np.arange(ROWS)
    samples = small.table().take(ids % len(small)).drop_columns(["id", "shard", "key"])
    shard = small.column("shard")[ids % len(small)] + ids // len(small) * len(small.shards)
    samples = samples.append_column("shard", pa.array(shard))
    samples = samples.append_column(
        "key", pa.array([f"google/q{i % 1632:04d}/{i:014d}.jpg" for i in range(ROWS)])
    )
    write_dataset(
        folder, samples, SKIPPED.empty_table(), small.classes, small.shards * (ROWS // len(small)), ""
    )


def first_batch(folder: Path) -> tuple[float, float]:
    """Seconds, and the peak megabytes beyond imports."""
    before, started = megabytes("VmRSS:"), time.perf_counter()
    dataset, settings = Dataset(folder), Data(train=folder)
    ids = Sampler(dataset.column("shard"), 256, seed=0).ids(0)
    reader = open_reader(dataset, settings)
    assert len([View(224).of(reader.read(i)) for i in ids.tolist()]) == len(dataset.labels[ids])
    return time.perf_counter() - started, megabytes("VmHWM:") - before


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        for count in FEW_IMAGES, 10 * FEW_IMAGES:
            images = write_images(work / f"images{count}", count)
            for kind, source in ("folders", images), ("Parquet", write_parquet(images, work / "in.parquet")):
                took, memory = afresh(packing, source, packed := work / f"{kind}{count}")
                print(f"packing {count:,} images from {kind}: {took:.1f} s, {memory:.0f} MB beyond imports")
        enlarge(Dataset(packed), work / "large")
        took, memory = afresh(first_batch, work / "large")
        print(f"first batch of 256 from {ROWS:,} rows: {took:.1f} s, {memory:.0f} MB beyond imports")
