"""The paper's ablation, and that of rcal+, from scratch on cifar10-lt with 40% noise.

python -m benchmarks.ablation DATA WORK
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.runs import packed, parser, print_table, scores

AUDITED = ["contrastive", "balanced_loss", "audit"]
OURS = [*AUDITED, "pseudo_labels", "prototypes"]
TAUGHT = [*OURS, "teacher"]
PARTS = {
    "One audit + teacher + strong augmentation = `rcal+`, on a long schedule": [
        *TAUGHT,
        "strong_augmentation",
    ],
    "One audit + teacher = `rcal+`, on a short one": TAUGHT,
    "CL + balanced loss + audit + pseudo-labels + prototypes = one audit": OURS,
    "CL + balanced loss + audit + pseudo-labels": OURS[:-1],
    "CL + balanced loss + audit": AUDITED,
    "CL + balanced loss": AUDITED[:-1],
    "One audit + mixup": [*OURS, "mixup"],
    "One audit + DC + REG": [*OURS, "calibration", "beta_term"],
    "CL + DC + REG + mixup = `rcal`": ["contrastive", "calibration", "beta_term", "mixup"],
    "CL + DC + REG": ["contrastive", "calibration", "beta_term"],
    "CL + DC": ["contrastive", "calibration"],
    "CL": ["contrastive"],
    "Nothing = `erm`": [],
}
SCORES = ("balanced_top1", "many", "medium", "few")


def rows(data: Path, work: Path, settings: list[str], preset: str) -> Iterator[list[object]]:
    shared = [*packed(data, work, "cifar10-lt", "noise40"), f"out={work / 'ablation'}", *settings]
    for title, parts in PARTS.items():
        result = scores(work, preset, *shared, "recipe=erm", *(f"parts.{part}=true" for part in parts))
        yield [title, *(result[name] for name in SCORES)]


if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--preset", default="cifar-cpu", help="`cifar10` is the paper's schedule, for a GPU")
    header = ["Parts", "Balanced top-1", "Many", "Medium", "Few"]
    print_table(header, rows(**vars(command.parse_intermixed_args())))
