"""Backbones, frozen and trained: one `rcal run` from `clothing`'s table with 40% wrong labels.

python -m benchmarks.foundation DATA WORK
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.runs import kept, parser, print_table
from rcal_dist import layout

SMALL, TRAINED = "data.image_size=112", ["finetune.epochs=3", "finetune.batch_size=32"]
CASES = {
    "DINOv2-S, adapters, 112 px": [SMALL, "finetune.adapter_rank=8", *TRAINED],
    "DINOv2-S, all weights, 112 px": [SMALL, "finetune.freeze_backbone=false", *TRAINED],
    "DINOv2-S, frozen, 112 px": [SMALL],
    "DINOv2-S, frozen, 168 px": ["data.image_size=168"],
    "DINOv2-S, frozen, 224 px": ["data.image_size=224"],
    "ResNet-18, frozen, 160 px": ["model.name=resnet18.a1_in1k", "data.image_size=160"],
    "ResNet-50, frozen, 160 px": ["model.name=resnet50.a1_in1k", "data.image_size=160"],
}


def measure(data: Path, settings: list[str]) -> dict[str, float]:
    """From the table to the report, with nothing cached. Memory is the peak of the largest process."""
    tables = [f"data.{split}={data / 'clothing' / split}.csv" for split in ("train", "test")]
    tables += ["data.label_column=noise40", "data.test_label_column=clean", "data.cache_embeddings=false"]
    with tempfile.TemporaryDirectory() as work:
        out, started = Path(work, "run"), time.perf_counter()
        command = [sys.executable, "-m", "rcal_dist", "run", "quickstart", *tables, *settings, f"out={out}"]
        usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)[2]
        top1 = layout.read_json(out / "evaluate" / layout.SCORES_FILE)["balanced_top1"]
    return {"top1": top1, "minutes": (time.perf_counter() - started) / 60, "gb": usage.ru_maxrss / 1e6}


def rows(data: Path, work: Path, settings: list[str]) -> Iterator[list[object]]:
    for title, own in CASES.items():
        yield [title, *kept(work, [own, settings], partial(measure, data, [*own, *settings])).values()]


if __name__ == "__main__":
    header = ["Backbone", "Balanced top-1", "Minutes", "GB"]
    print_table(header, rows(**vars(parser(__doc__).parse_intermixed_args())))
