"""Record what a release writes and offers. Run it with that release first on the path:

    git worktree add ../release COMMIT
    PYTHONPATH=../release python tests/release/record.py tests/release/0.1

It writes `files.tar.xz` and `interface.json`, and uses only the release's commands and Python API.
"""

import inspect
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import typer
from PIL import Image

import rcal_dist
from rcal_dist.cli import app
from rcal_dist.config.load import PRESETS, fields, load_config

ROOT_MARK = "@ROOT@"  # Stands for the folder that the files are unpacked into.
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
# Small rates keep one processor's rounding from growing into another result.
SETTINGS = """
    data.train=packed data.test=indexed data.image_size=32 data.workers=0 model.name=test_efficientnet
    pretrain.epochs=2 pretrain.batch_size=16 pretrain.lr=0.003 finetune.epochs=3 finetune.batch_size=16
    finetune.backbone_lr=1e-4 finetune.head_lr=0.02 parts.calibration=true parts.beta_term=true
    parts.mixup=true calibrate.samples_per_class=8 runtime.device=cpu runtime.precision=fp32
    tracking.enabled=false tracking.every_steps=1
""".split()  # noqa: SIM905


def interface():
    commands = typer.main.get_command(app).commands
    return {
        "commands": {
            name: {
                ("/".join(p.opts) if p.param_type_name == "option" else f"argument {place}"): {
                    "required": p.required,
                    "default": None if p.default is None else str(p.default),
                }
                for place, p in enumerate(command.params)
            }
            for name, command in commands.items()
        },
        "settings": {key: "required" if f.is_required() else str(f.default) for key, f in fields()},
        "presets": {p.stem: load_config(p, ["data.train=."]).recipe for p in sorted(PRESETS.glob("*.yaml"))},
        "functions": {
            name: {
                p.name: [place, repr(p.default)]
                for place, p in enumerate(inspect.signature(getattr(rcal_dist, name)).parameters.values())
            }
            for name in rcal_dist.__all__
        },
    }


def rcal(*arguments, stop_in=None):
    job = subprocess.Popen([sys.executable, "-m", "rcal_dist", *arguments])
    if stop_in:
        run = Path(arguments[-1].removeprefix("out="))
        while not any(log.read_text().count("\n") > 1 for log in run.glob(f"unfinished/{stop_in}-*/*.jsonl")):
            time.sleep(0.005)
        job.terminate()
    assert job.wait() == (75 if stop_in else 0)


def write_files():
    random = np.random.default_rng(0)
    for (name, colour), count in zip(COLOURS.items(), (36, 18, 10), strict=True):
        Path("images", name).mkdir(parents=True)
        for number in range(count):
            pixels = random.normal(colour, 35, (6, 6, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(f"images/{name}/{number}.png")
    for number in range(3):
        Path(f"images/red/{number}.png").rename(f"images/green/red {number}.png")
    rcal("pack", "images", "packed", "--shard-size=40")
    shutil.copytree("packed/shards", "shards")
    rcal("index", "shards", "indexed", "--classes=packed")

    rcal("run", *SETTINGS, "out=finished")
    rcal("run", *SETTINGS, "out=pretraining", stop_in="pretrain")
    rcal("run", *SETTINGS, "out=finetuning", stop_in="finetune")
    rcal("export", "finished", "--out=export")
    rcal("predict", "finished", "images", "--out=predictions.csv")
    rcal("audit", "finished/embed/embeddings.npy", "finished/audit/samples.csv", "--out=audit")
    inspected = subprocess.check_output([sys.executable, "-m", "rcal_dist", "inspect", "packed", "--json"])
    Path("inspect.json").write_bytes(inspected)


def main(target):
    target.mkdir(exist_ok=True)
    (target / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    os.environ |= {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    with (
        tempfile.TemporaryDirectory() as root,
        tarfile.open(target / "files.tar.xz", "w:xz", preset=9) as tar,
    ):
        os.chdir(root)
        write_files()
        onnx = Path("export/model.onnx")
        for folder in sys.prefix, str(Path(rcal_dist.__file__).parents[1]):  # In its stack traces.
            onnx.write_bytes(onnx.read_bytes().replace(folder.encode(), b"_" * len(folder)))
        for path in sorted(Path().rglob("*")):
            if path.suffix in (".yaml", ".json", ".jsonl", ".html"):
                path.write_text(path.read_text().replace(root, ROOT_MARK))
            tar.add(path, recursive=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
