"""Two ranks of one thread beside one rank of one thread, on the CPU, with the same images a rank.

python -m benchmarks.speed.ranks DATASET [key=value ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rcal_dist.runtime.journal import METRICS_FILE, read_records

DEFAULTS = [
    "model.name=resnet18",
    "data.image_size=64",
    "pretrain.epochs=1",
    "data.workers=0",
    "runtime.device=cpu",
]
STAGES = {"pretraining": ["pretrain"], "embedding": ["embed"], "calibration": ["lof", "audit", "calibrate"]}


def seconds(ranks: int, dataset: str, *settings: str) -> dict[str, float]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    with tempfile.TemporaryDirectory() as out:
        own = (
            f"data.train={dataset}",
            f"out={out}",
            "tracking.enabled=false",
            f"pretrain.batch_size={128 * ranks}",
        )
        command = [*launcher, "-m", "rcal_dist", "calibrate", *DEFAULTS, *own, *settings]
        subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        took = {r["stage"]: r["seconds"] for r, _ in read_records(Path(out, METRICS_FILE)) if "seconds" in r}
    return {title: sum(took[stage] for stage in stages) for title, stages in STAGES.items()}


if __name__ == "__main__":
    one, two = (seconds(ranks, *sys.argv[1:]) for ranks in (1, 2))
    for title in STAGES:
        print(f"{title}: {one[title]:.1f} s alone, {two[title]:.1f} s on two, {one[title] / two[title]:.2f}×")
