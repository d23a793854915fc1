"""A first `rcal run quickstart` on `vegetables`, beside its two models' bare forward passes.

    python -m benchmarks.speed.first_run DATA [key=value ...] [--images N]

The run is a new process with an empty cache, from the table to the report. The weights are on disk already.
The bare passes are on resident tensors, in the run's arithmetic. An eighth of them is timed before the run,
and an eighth after it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

from benchmarks.runs import RCAL, print_table
from rcal_dist.config import load_config
from rcal_dist.config.schema import Runtime
from rcal_dist.data.loading.prefetch import inference_batches
from rcal_dist.distributed import process
from rcal_dist.distributed.world import World, join
from rcal_dist.job.arithmetic import takes_int8
from rcal_dist.models.encoder import Encoder
from rcal_dist.models.image_text import ImageText
from rcal_dist.models.int8 import PROVEN, Int8Encoder


@torch.no_grad()
def bare_seconds(model: Encoder | ImageText, images: int, runtime: Runtime, world: World) -> float:
    int8, size = takes_int8(runtime, world, harmless=model.name in PROVEN), model.image_size
    model.to(world.device).eval().bf16 = world.bf16 and not int8
    forward = Int8Encoder(model, model.name, size, torch.get_num_threads()) if int8 else model
    batches = inference_batches(range(images), size, world)
    pixels = torch.rand(len(batches[0]), 3, size, size, device=world.device)
    forward(pixels).cpu()
    started = time.perf_counter()
    for batch in batches:
        forward(pixels[: len(batch)]).cpu()
    return time.perf_counter() - started


def timed_run(settings: list[str]) -> float:
    with tempfile.TemporaryDirectory() as work:
        command, started = [*RCAL, "run", "quickstart", *settings, f"out={work}/run"], time.perf_counter()
        subprocess.run(command, env=os.environ | {"RCAL_CACHE_DIR": work}, stdout=sys.stderr, check=True)
        return time.perf_counter() - started


def main(data: Path, settings: list[str], most: int | None, work: Path) -> None:
    rows = pd.read_csv(data / "vegetables" / "train.csv").sample(frac=1, random_state=0)[:most]
    paths = [(data / "vegetables" / path).absolute() for path in rows.path]
    rows.assign(path=paths)[["path", "label"]].to_csv(table := work / "labels.csv", index=False)
    settings, images = [f"data.train={table}", *settings], len(rows)
    config = load_config("quickstart", settings)
    process.keep_freed_memory()
    models = Encoder(config.model.name, config.data.image_size, True), ImageText(config.text.model)

    def bare() -> float:
        """Half of the whole time."""
        with join(config.runtime) as world:
            seconds = sum(bare_seconds(model, images // 8, config.runtime, world) for model in models)
        return seconds / (images // 8) * images / 2

    before, run, after = bare(), timed_run(settings), bare()
    row = [before + after, run, f"{run / (before + after):.2f}"]
    print_table(["Bare passes, s", "First run, s", "Ratio"], [row])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="holds vegetables; see docs/results.md")
    parser.add_argument("settings", nargs="*", help="key=value, for the run")
    parser.add_argument("--images", dest="most", type=int, help="fewer are quicker, and give a worse ratio")
    with tempfile.TemporaryDirectory() as folder:
        main(**vars(parser.parse_intermixed_args()), work=Path(folder))
