"""The three recipes, and their parts one by one, from scratch.

    python -m benchmarks.ablation DATA WORK [key=value ...] [--rows NAME ...] [--set NAME] [--labels COLUMN]

All rows share one pretraining.
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import runs, sets


def only(*parts: str) -> list[str]:
    return ["recipe=erm", *(f"parts.{part}=true" for part in parts)]


# A name that begins with + adds a part to the row above.
ROWS = {
    "erm": ["recipe=erm"],
    "moco": only("contrastive"),
    "+calibration": only("contrastive", "calibration", "two_optimizers"),
    "+beta_term": only("contrastive", "calibration", "two_optimizers", "beta_term"),
    "rcal": ["recipe=rcal"],
    "rcal-one-optimizer": ["recipe=rcal", "parts.two_optimizers=false"],
    "rcal-frozen": ["recipe=rcal", "finetune.freeze_backbone=true"],
    "moco+balanced_loss": only("contrastive", "balanced_loss"),
    "+audit": only("contrastive", "balanced_loss", "audit"),
    "+pseudo_labels": only("contrastive", "balanced_loss", "audit", "pseudo_labels"),
    "+prototypes": only("contrastive", "balanced_loss", "audit", "pseudo_labels", "prototypes"),
    "rcal+": ["recipe=rcal+"],
}
LABEL_COLUMNS = {"cifar10-lt": "noise40", "faces": "label", "signs": "label"}
SCORES = "balanced_top1", "many", "medium", "few"


def rows(
    data: Path,
    work: Path,
    settings: list[str],
    preset: str,
    names: list[str],
    folder: str,
    labels: str | None,
) -> Iterator[list[object]]:
    tables = sets.train_and_test(data / folder, labels or LABEL_COLUMNS[folder], work)
    out = runs.code_folder(work) / f"ablation-{folder}"
    for name in names:
        result = runs.scores(out, preset, *tables, *ROWS[name], *settings)
        yield [f"`{name}`", *(result[score] for score in SCORES)]


if __name__ == "__main__":
    parser = runs.parser(__doc__)
    parser.add_argument("--preset", default="cifar-cpu", help="`cifar10` is the paper's schedule, for a GPU")
    parser.add_argument("--rows", dest="names", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--set", dest="folder", choices=LABEL_COLUMNS, default="cifar10-lt")
    parser.add_argument("--labels", help="another column; `clean` shows what a recipe could reach at best")
    header = ["Recipe", "Balanced top-1", "Many", "Medium", "Few"]
    runs.print_table(header, rows(**vars(parser.parse_intermixed_args())))
