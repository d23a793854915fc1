"""The review page on 2.4 million generated rows in 1,000 classes: its start, its memory and its answers.

python -m benchmarks.speed.review WORK
"""

import argparse
import json
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from benchmarks.datasets import write_images
from benchmarks.runs import print_table
from rcal_dist.data.dataset import SKIPPED, write_dataset
from rcal_dist.ingest.pack import pack
from rcal_dist.ingest.sources import list_sources
from rcal_dist.storage import atomic, layout
from rcal_dist.storage.findings_file import save_findings
from rcal_dist.storage.rows import create_rows, write_rows
from rcal_dist.storage.tensor_file import save_arrays

ROWS, CLASSES, BLOCK_ROWS, REPEATS = 2_400_000, 1000, 50_000, 5
REQUESTS = {
    "The first page": "images?",
    "A later page": "images?start=100000&",
    "A filter by class and kind": "images?label=7&kind=outlier&",
    "A filter by pair and state": "images?label=7&suggested=8&state=any&",
    "The surest first": "images?order=surest&",
    "Duplicates": "images?kind=duplicate&",
    "An image beside typical ones": "images/12345?",
    "Progress": "progress?",
    "More like this": "images?like=12345&kind=all&",
    "A class's clusters": "clusters/7?",
}


def write_run(run: Path, dim: int) -> None:
    """The index's rows have hashes of their own, so no picture can be read."""
    small, random = (
        pack(list_sources([write_images(run / "images", 20)]), run / "small"),
        np.random.default_rng(0),
    )
    ids, labels = np.arange(ROWS), random.integers(CLASSES, size=ROWS)
    own = {
        "key": [f"google/q{i % 1632:04d}/{i:014d}.jpg" for i in range(ROWS)],
        "label": labels,
        "truth": labels,
    }
    own |= {
        "shard": 0 * ids,
        "offset": ids,
        "size": 0 * ids,
        "hash": random.integers(2**64, size=ROWS, dtype=np.uint64),
    }
    names = [f"class {k}" for k in range(CLASSES)]
    write_dataset(run / "dataset", pa.table(own), SKIPPED.empty_table(), names, small.shards, "")

    score, junk = torch.rand(ROWS) ** 3, torch.rand(ROWS) < 0.4
    found = {"score": score, "outlier_probability": score * junk, "weight": (1 - score) ** 2}
    found |= {"alternative_label": torch.randint(CLASSES, (ROWS,)), "alternative_probability": score * ~junk}
    found |= {"mislabelled": (score > 0.5) & ~junk, "outlier": (score > 0.5) & junk}
    copies = torch.where(torch.from_numpy(ids % 50 == 1), torch.from_numpy(ids - 1), -1)
    save_findings(run / "audit" / layout.FINDINGS_FILE, found | {"duplicate_of": copies})

    path, centres = run / "embed" / layout.EMBEDDINGS_FILE, torch.randn(CLASSES, dim)
    create_rows(path, ROWS, dim)
    for start in range(0, ROWS, BLOCK_ROWS):
        write_rows(path, start, centres[labels[start : start + BLOCK_ROWS]] + torch.randn(BLOCK_ROWS, dim))
    cells = (labels[:, None] + np.arange(3)) % CLASSES  # As many and as large as the neighbor search makes.
    save_arrays(run / "neighbors" / layout.GROUPS_FILE, {"cells": cells.astype(np.int32)})
    atomic.write_json(run / layout.CONFIG_FILE, {"data": {"train": str(run / "dataset")}})


def measure(run: Path) -> list[list[object]]:
    started = time.perf_counter()
    command = [sys.executable, "-m", "rcal_dist", "review", str(run), "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        root, _, token = server.stdout.readline().strip().partition("?")

        def seconds(request: str, body: Any = None) -> float:
            began, data = time.perf_counter(), body and json.dumps(body).encode()
            url, headers = f"{root}api/{request}{token}", {"Content-Type": "application/json"}
            urllib.request.urlopen(urllib.request.Request(url, data, headers)).read()
            return time.perf_counter() - began

        try:
            seconds("images?")
            rows: list[list[object]] = [
                ["From the command to the first page", f"{time.perf_counter() - started:.2f} s"]
            ]
            for title, request in REQUESTS.items():
                rows.append([title, f"{max(seconds(request) for _ in range(REPEATS)):.2f} s"])

            def suspects(label: int) -> list[list[int]]:
                found = json.load(urllib.request.urlopen(f"{root}api/matching?label={label}&{token}"))
                return [[each["id"], each["action"]] for each in found]

            drops = ({"verdict": "drop", "images": suspects(label)} for label in range(10, 10 + REPEATS))
            rows.append(
                ["Dropping a class's suspects", f"{max(seconds('decide?', each) for each in drops):.2f} s"]
            )
            peak = int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        finally:
            server.terminate()
    return [*rows, ["Peak resident memory", f"{peak / 1e6:.2f} GB"]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--dim", type=int, default=2048)
    arguments = parser.parse_args()
    folder = arguments.work.absolute() / f"review-{arguments.dim}"
    if not (folder / layout.CONFIG_FILE).exists():
        write_run(folder, arguments.dim)
    print_table(["", f"The slowest of {REPEATS}"], measure(folder))
