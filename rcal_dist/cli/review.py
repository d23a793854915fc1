"""The commands that review a run's suspects, and write the clean copy."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from rcal_dist.errors import UserError
from rcal_dist.storage import layout

if TYPE_CHECKING:
    from rcal_dist.review.review_data import ReviewData

app = typer.Typer()

Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder, or that of `rcal audit`.")]
Images = Annotated[
    Path | None, Option(exists=True, help="For `rcal audit`: the folder or dataset that its keys name.")
]


@app.command()
def review(
    run: Run,
    port: Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1. By default, a free one.")] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
    images: Images = None,
    export: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Only write the decisions as a table.")
    ] = None,
) -> None:
    """See the suspects on a local web page, and keep, relabel or drop them."""
    data = _open(run, images)
    if export:
        from rcal_dist.review.export import export_table

        print(f"{export}: {export_table(data, export):,} decisions")
    else:
        from rcal_dist.review.server import serve

        serve(data, port, not no_browser)


@app.command()
def clean(
    run: Run,
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to create.")],
    kind: Annotated[
        Literal["folders", "parquet", "webdataset"],
        Option("--format", help="Class folders, a Hugging Face dataset, or tar shards."),
    ] = "folders",
    val: Annotated[float, Option(min=0, max=1, metavar="SHARE", help="Of each class, for validation.")] = 0,
    test: Annotated[float, Option(min=0, max=1, metavar="SHARE", help="Of each class, for testing.")] = 0,
    only_decided: Annotated[
        bool, Option("--only-decided", help="Keep the flagged images that nobody has decided on.")
    ] = False,
    images: Images = None,
) -> None:
    """Write a copy of the data without its errors. The same command again resumes."""
    from rcal_dist.cleaning import Options, clean

    print(clean(_open(run, images), out, Options(kind, val, test, only_decided)))


def _open(folder: Path, images: Path | None) -> "ReviewData":
    if folder.name == "audit" and (folder / layout.RECORD_FILE).exists():
        folder = folder.parent
    if (folder / layout.CONFIG_FILE).is_file():
        from rcal_dist.review.review_data import open_run

        return open_run(folder)
    if (folder / layout.SAMPLES_TABLE).is_file():
        from rcal_dist.review.audit_folder import open_audit

        return open_audit(folder, images)
    raise UserError(f"{folder} is neither a run's folder nor that of `rcal audit`. Give the `out` of either.")
