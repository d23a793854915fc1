"""Commands that make and examine datasets."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from rcal_dist.data.dataset import Dataset

app = typer.Typer()

ROWS_SHOWN = 10

NewDataset = Annotated[Path, Argument(metavar="DATASET", help="The folder to create.")]
Classes = Annotated[
    Path | None, Option(help="Class names in order, one a line; or a dataset to take them from.")
]
Workers = Annotated[int | None, Option(min=1, help="Processes to use. By default, one a core.")]
Sheet = Annotated[str | None, Option(help="Of a spreadsheet that has several.")]
GroupColumn = Annotated[
    str | None, Option(help="A column or field whose rows belong together: a patient, a video.")
]
MaxFailures = Annotated[float, Option(min=0, max=1, help="Stop if more than this share is unusable.")]


@app.command()
def pack(
    source: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            help="Class folders, a table, an archive, a Hugging Face dataset, a WebVision, Clothing1M or "
            "CIFAR root, or a dataset to add to.",
        ),
    ],
    dataset: NewDataset,
    path_column: Annotated[
        str | None, Option(help="The table's files. By default, the column that leads to images.")
    ] = None,
    root: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="The folder of the table's images.")
    ] = None,
    sheet: Sheet = None,
    class_depth: Annotated[int | None, Option(min=1, help="How many folders down the classes are.")] = None,
    label_column: Annotated[str | None, Option(help="The table's labels. By default, `label`.")] = None,
    truth_column: Annotated[str | None, Option(help="Known true labels. Training never reads them.")] = None,
    group_column: GroupColumn = None,
    classes: Classes = None,
    drop_unlisted: Annotated[
        bool, Option("--drop-unlisted", help="Leave out labels not in --classes.")
    ] = False,
    split: Annotated[str | None, Option(help="Which split to take, such as train, val or train+val.")] = None,
    subset: Annotated[
        int | None, Option(min=1, help="WebVision's first N classes, from Google only.")
    ] = None,
    short_side: Annotated[int | None, Option(min=8, help="Shrink larger images to this many pixels.")] = None,
    shard_size: Annotated[int, Option(min=1, help="Images a shard.")] = 1000,
    workers: Workers = None,
    max_failures: MaxFailures = 0.5,
) -> None:
    """Write labelled images to shuffled WebDataset shards."""
    from rcal_dist.data.classes import read_classes
    from rcal_dist.ingest.any_source import is_shards
    from rcal_dist.ingest.pack import pack
    from rcal_dist.ingest.sources import list_sources

    columns = {"path_column": path_column, "label_column": label_column, "truth_column": truth_column}
    layout = {"root": root, "sheet": sheet, "class_depth": class_depth, "split": split, "subset": subset}
    others = [path_column, truth_column, root, sheet, class_depth, subset, short_side, drop_unlisted]
    if len(source) == 1 and not any(others) and Path(source[0]).exists() and is_shards(Path(source[0])):
        # They are packed already.
        return index(
            source[0], dataset, label_column, None, group_column, classes, split, workers, max_failures
        )
    packed = pack(
        list_sources(source, group_column=group_column, **columns, **layout),
        dataset,
        classes=read_classes(classes) if classes else None,
        drop_unlisted=drop_unlisted,
        shard_size=shard_size,
        short_side=short_side,
        workers=workers,
        max_failures=max_failures,
    )
    return _announce(packed)


@app.command()
def index(
    shards: Annotated[str, Argument(help="A folder, glob or braces; local, http(s):// or s3://.")],
    dataset: NewDataset,
    label: Annotated[
        str | None, Option(help="cls, txt or a JSON field. By default cls, `label`, then txt.")
    ] = None,
    image: Annotated[str | None, Option(help="Which of a sample's images to take, such as jpg.")] = None,
    group_column: GroupColumn = None,
    classes: Classes = None,
    split: Annotated[
        str | None, Option(help="Which split to take. Of split folders, train by default.")
    ] = None,
    workers: Workers = None,
    max_failures: MaxFailures = 0.5,
) -> None:
    """Adopt existing WebDataset shards, without changing them."""
    from rcal_dist.data.classes import read_classes
    from rcal_dist.ingest.index import index

    names = read_classes(classes) if classes else None
    _announce(
        index(
            shards,
            dataset,
            label=label,
            image=image,
            group_column=group_column,
            classes=names,
            split=split,
            workers=workers,
            max_failures=max_failures,
        )
    )


@app.command()
def derive(
    source: Annotated[Path, Argument(help="A dataset with clean labels.")],
    dataset: NewDataset,
    imbalance: Annotated[float, Option(min=1, help="Size of the largest class over the smallest.")] = 1,
    noise: Annotated[float, Option(min=0, max=1, help="Share of the labels to change.")] = 0,
    noise_kind: Annotated[
        Literal["prior", "uniform", "pair"],
        Option(help="To other classes by their size (the paper), to any alike, or to the next."),
    ] = "prior",
    seed: Annotated[int, Option(min=0, help="Fixes which images stay and which labels change.")] = 0,
) -> None:
    """Give a dataset a long tail and wrong labels, copying no image."""
    from rcal_dist.data.dataset import Dataset
    from rcal_dist.ingest.derive import derive

    _announce(derive(Dataset(source), dataset, imbalance, noise, noise_kind, seed))


@app.command()
def relabel(
    source: Annotated[Path, Argument(help="The run, or the dataset that it audited.")],
    table: Annotated[Path, Argument(help="Its samples.csv, with labels corrected and rows deleted.")],
    dataset: NewDataset,
    label_column: Annotated[str, Option(help="The new labels. An empty one drops its image.")] = "label",
    partial: Annotated[bool, Option("--partial", help="Keep the images that have no row.")] = False,
    new_class: Annotated[list[str] | None, Option(help="A class that the source lacks. Repeatable.")] = None,
    empty_class: Annotated[
        list[str] | None, Option(help="A class that may lose all its images. Repeatable.")
    ] = None,
    sheet: Sheet = None,
) -> None:
    """Apply corrections from the audit's table, copying no image."""
    from rcal_dist.data.run_datasets import dataset_at
    from rcal_dist.ingest.relabel import relabel

    consent = new_class or [], empty_class or []
    _announce(relabel(dataset_at(source), table, dataset, label_column, partial, *consent, sheet))


@app.command()
def inspect(
    dataset: Annotated[Path, Argument(help="A dataset's folder.")],
    as_json: Annotated[bool, Option("--json", help="Print everything, as JSON.")] = False,
    test: Annotated[Path | None, Option(help="A test set: count its images that are in this one.")] = None,
    verify: Annotated[
        bool, Option("--verify", help="Read every image and check it against the index.")
    ] = False,
) -> None:
    """Show class counts, imbalance, skipped files and duplicates."""
    from rcal_dist.data.dataset import Dataset
    from rcal_dist.ingest import inspect

    opened = Dataset(dataset)
    if verify:
        inspect.verify(opened)
    summary = inspect.summarise(opened, Dataset(test) if test else None)
    print(json.dumps(summary, indent=2) if as_json else "\n".join(_describe(summary)))


def _announce(dataset: "Dataset") -> None:
    from rcal_dist.console import warn
    from rcal_dist.ingest.recap import recap, warnings_about

    print("\n".join(recap(dataset)), flush=True)
    for warning in warnings_about(dataset):
        warn(warning)


def _describe(summary: dict[str, Any]) -> list[str]:
    def listed(rows: list[str], most: int = ROWS_SHOWN) -> list[str]:
        gap = [f"  … {len(rows) - 2 * most:,} more; --json lists all"]
        return rows if len(rows) <= 2 * most + 1 else rows[:most] + gap + rows[-most:]

    by_size = sorted(summary["classes"].items(), key=lambda entry: -entry[1])
    lines = [
        f"{summary['num_samples']:,} images, {summary['num_bytes'] / 1e6:,.1f} MB "
        f"in {summary['num_shards']:,} shards",
        f"{len(by_size):,} classes, imbalance {summary['imbalance']:,.1f}",
        *listed([f"  {count:>9,}  {name}" for name, count in by_size]),
        f"{summary['num_unlabelled']:,} without a label",
        f"{summary['num_skipped']:,} skipped",
        *listed([f"  {row['key']}: {row['reason']}" for row in summary["skipped"]]),
        f"{summary['num_duplicates']:,} duplicates; {summary['num_duplicates_across_classes']:,} images "
        "have a copy in another class",
        *listed(
            [
                f"  {len(g['keys']):,} × {g['keys'][0]} in {', '.join(g['classes'])}"
                for g in summary["duplicates"]
            ]
        ),
    ]
    if summary["known_noise_rate"] is not None:
        lines.append(f"{summary['known_noise_rate']:.1%} of the labels differ from the known truth")
    if summary["num_shared_with_test"] is not None:
        lines.append(f"{summary['num_shared_with_test']:,} test images are also in this dataset")
    return lines
