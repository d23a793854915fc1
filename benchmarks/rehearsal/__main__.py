"""The whole pipeline on two nodes, from `rcal index` to `rcal clean`, with one rank killed on the way.

    python -m benchmarks.rehearsal WORK [key=value ...] [--images N]

It needs root, for the network namespaces. The images come over HTTP, and the run goes to an MLflow server.
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.rehearsal.meter import Meter
from benchmarks.rehearsal.nodes import ADDRESSES, started, two_nodes
from benchmarks.rehearsal.shards import SIDE, write_shards
from benchmarks.runs import RCAL, print_table
from rcal_dist.pipeline.plan import STAGES
from rcal_dist.storage.layout import CHECKPOINT_FILE, REPORT_FILE, UNFINISHED
from tests.support.image_text import write_colour_model

LAUNCHER = Path(__file__).parents[2] / "launchers/torchrun.sh"
SHARDS_PORT, MLFLOW_PORT, BATCH = 8000, 5000, 256
SETTINGS = [
    *("model.name=convnet6", f"data.image_size={SIDE}", "data.flip=false", "data.workers=0"),
    *("pretrain.epochs=1", f"pretrain.batch_size={BATCH}", "pretrain.queue_size=4096"),
    *("pretrain.min_crop_area=0.8", "finetune.epochs=1", f"finetune.batch_size={BATCH}"),
    *("parts.calibration=true", "text.enabled=true", f"tracking.uri=http://127.0.0.1:{MLFLOW_PORT}"),
]
FETCH = sys.executable, "-c", "import sys, urllib.request; urllib.request.urlopen(sys.argv[1]).read()"


def command(meter: Meter, title: str, node: str, *arguments: object, **variables: object) -> None:
    with started(node, *arguments, **variables) as process:
        meter.watch([psutil.Process(process.pid)], lambda: title, lambda: process.poll() is not None)
    if process.returncode:
        sys.exit(f"{title} failed.")


def job(
    meter: Meter, nodes: list[str], work: Path, settings: list[str], kill: Callable[[], bool]
) -> list[int]:
    """A rank on each node. The second is killed once `kill()` holds. Returns the launchers' exit codes."""

    def stage() -> str:
        begun = [folder.name.partition("-")[0] for folder in (work / "run" / UNFINISHED).glob("*")]
        return begun[0] if begun else "between the stages"

    with ExitStack() as stack:
        launchers = []
        for number, node in enumerate(nodes):
            own = *settings, f"data.cache_dir={work / f'node-{number}'}"
            place = {"NODES": 2, "NODE_RANK": number, "MASTER_ADDR": ADDRESSES[0], "PYTHON": sys.executable}
            launchers.append(stack.enter_context(started(node, LAUNCHER, "run", *own, **place)))
        ranks = list(map(rank_of, launchers))

        def ended() -> bool:
            return all(launcher.poll() is not None for launcher in launchers)

        meter.watch(ranks, stage, lambda: ended() or kill())
        if not ended():
            ranks[1].kill()
        return [launcher.wait() for launcher in launchers]


def rank_of(launcher: subprocess.Popen[bytes]) -> psutil.Process:
    while launcher.poll() is None:
        time.sleep(0.1)
        for child in psutil.Process(launcher.pid).children():
            if "rcal_dist" in child.cmdline():
                return child
    sys.exit("A launcher started no rank.")


def first_page(meter: Meter, node: str, run: Path) -> None:
    began = time.monotonic()
    with started(node, *RCAL, "review", run, "--no-browser", stdout=subprocess.PIPE) as server:
        root, _, token = server.stdout.readline().decode().strip().partition("?")
        with started(node, *FETCH, f"{root}api/images?{token}") as client:
            meter.watch([psutil.Process(server.pid)], lambda: "review", lambda: client.poll() is not None)
    meter.steps["review"].seconds = time.monotonic() - began
    if client.returncode:
        sys.exit("The review gave no first page.")


def rehearse(shards: Path, names: str, work: Path, settings: list[str]) -> Meter:
    meter, run, caches = Meter(), work / "run", {"TMPDIR": work}
    mlflow = (
        sys.executable,
        "-m",
        "mlflow",
        "server",
        f"--port={MLFLOW_PORT}",
        "--workers=1",
        "--uvicorn-opts=--log-level=warning",
    )
    stores = f"--backend-store-uri=sqlite:///{work}/mlflow.db", f"--artifacts-destination={work}/artifacts"
    settings = [*SETTINGS, f"data.train={work / 'dataset'}", f"out={run}", *settings]
    with two_nodes() as nodes, ExitStack() as servers:
        for node in nodes:
            servers.enter_context(
                started(node, sys.executable, "-m", "benchmarks.rehearsal.server", shards, SHARDS_PORT)
            )
        servers.enter_context(started(nodes[0], *mlflow, *stores, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"))
        url = f"http://127.0.0.1:{SHARDS_PORT}/{names}"
        command(meter, "index", nodes[0], *RCAL, "index", url, work / "dataset")

        if not all(
            job(
                meter,
                nodes,
                work,
                settings,
                lambda: any(run.glob(f"{UNFINISHED}/finetune-*/{CHECKPOINT_FILE}")),
            )
        ):
            sys.exit("The job outlived the kill of a rank.")
        if any(job(meter, nodes, work, settings, lambda: False)) or not (run / REPORT_FILE).exists():
            sys.exit("The job did not finish after the kill.")
        first_page(meter, nodes[0], run)
        command(
            meter, "clean", nodes[0], *RCAL, "clean", run, work / "clean", "--format=webdataset", **caches
        )
    return meter


def main(work: Path, settings: list[str], images: int) -> None:
    shards, own = (work.absolute() / f"{name}-{images}" for name in ("shards", "rehearsal"))
    names = write_shards(shards, images)
    shutil.rmtree(own, ignore_errors=True)
    own.mkdir()
    model, third = write_colour_model(own / "image-text"), max(images // BATCH // 3, 1)
    settings = [
        f"text.model={model}",
        "data.cache_embeddings=false",
        f"checkpoint.every_steps={third}",
        *settings,
    ]
    meter = rehearse(shards, names, own, settings)
    print_table(["Step", "Seconds", "With one rank at work", "GB a process"], meter.rows())
    of_run = [usage for name, usage in meter.steps.items() if name in (*STAGES, "between the stages")]
    alone = sum(usage.alone for usage in of_run) / sum(usage.seconds for usage in of_run)
    print(f"\nOne rank works alone for {alone:.1%} of the run.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path, help="takes the shards and the run")
    parser.add_argument("settings", nargs="*", help="key=value, for the run")
    parser.add_argument("--images", type=int, default=1_000_000)
    main(**vars(parser.parse_intermixed_args()))
