"""Commands that use a finished run."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rcal_dist.errors import UserError

app = typer.Typer()

Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]


class Format(StrEnum):
    safetensors = "safetensors"
    timm = "timm"
    onnx = "onnx"
    mlflow = "mlflow"


@app.command()
def report(run: Run) -> None:
    """Write a run's report.html again."""
    from rcal_dist.config import load_config
    from rcal_dist.report import write_report

    print(write_report(load_config(run.absolute())))


@app.command()
def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN RUN...", help="Each is compared with the first.")],
) -> None:
    """Show how runs differ, and whether their scores differ by more than chance."""
    from rcal_dist.cli.compare import compare

    print("\n".join(compare(runs)))


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Delete them. Runs keep their own.")] = False,
) -> None:
    """Show the embeddings that are kept across runs."""
    from rcal_dist.storage.embedding_cache import EmbeddingCache, cache_root, size_limit

    caches = EmbeddingCache.all()
    summaries = [summary for each in caches if (summary := each.summary())["bytes"]]
    total = sum(summary["bytes"] for summary in summaries)
    state = f"holds {total / 1e6:,.1f} MB" if total else "is empty"
    print(f"{cache_root()} {state}. The limit is {size_limit() / 1e9:g} GB (RCAL_CACHE_GB).")
    for summary in summaries:
        encoder = "an unknown encoder"
        if "backbone" in summary:
            size = f" at {summary['image_size']} px" if summary["image_size"] else ", phrases"
            encoder = f"{summary['backbone']}{size}, as {summary['stored_as']}"
        print(f"{summary['images']:>11,} images {summary['bytes'] / 1e6:>9,.1f} MB  {encoder}")
    if clear:
        for each in caches:
            each.clear()
        print("The cache is now empty.")


@app.command()
def predict(
    run: Annotated[Path, Argument(metavar="RUN", help="A run's folder, an export's, or a model's file.")],
    images: Annotated[list[Path], Argument(metavar="IMAGES...", help="Files, folders and datasets.")],
    out: Annotated[Path, Option(metavar="FILE.csv", help="The table to write.")],
    top_k: Annotated[int, Option(min=1, help="How many classes to give for an image.")] = 5,
) -> None:
    """Classify images."""
    from rcal_dist.console import say
    from rcal_dist.serving.predict import predict

    rows, unreadable = predict(run, images, out, top_k)
    say(f"{out}: {rows:,} images, {unreadable:,} unreadable")


@app.command()
def export(
    run: Run,
    out: Annotated[Path | None, Option(metavar="DIR", help="By default, RUN/export.")] = None,
    formats: Annotated[list[Format] | None, Option("--format", help="Repeatable. By default, all.")] = None,
) -> None:
    """Write the model as safetensors, for timm, as ONNX and for MLflow."""
    from rcal_dist.serving.export import export

    for line in export(run, out, [chosen.value for chosen in formats or []]):
        print(line, flush=True)


@app.command()
def sync(run: Run) -> None:
    """Deliver to MLflow what an outage held back."""
    from rcal_dist.config import load_config
    from rcal_dist.tracking import background, mlflow_sync

    config = load_config(run.absolute())
    try:
        mlflow_sync.deliver(config.out, background.store_uri(config), config.tracking.experiment)
    except Exception as error:
        raise UserError(f"MLflow did not take the run: {error}") from None
    print(f"MLflow has all of {run}.")
