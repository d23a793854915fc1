"""Why the paper's parts do or do not help: its ablation, as the features are held ever closer to z⁰.

python -m benchmarks.paper DATA WORK
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.runs import packed, parser, print_table, scores

PARTS = {"CL": "contrastive", "+ DC": "calibration", "+ REG": "beta_term", "+ mixup": "mixup"}
PAPERS_RATES = [
    "finetune.epochs=8",
    "finetune.batch_size=128",
    "finetune.backbone_lr=0.01",
    "finetune.head_lr=0.016",
]
COLUMNS = {
    "Frozen": ["finetune.freeze_backbone=true"],
    "The paper's rates": PAPERS_RATES,
    "… and β = 32": [*PAPERS_RATES, "finetune.beta=32"],
}


def rows(data: Path, work: Path, settings: list[str]) -> Iterator[list[object]]:
    name = "cifar10-lt"
    shared = [*packed(data, work, name, "noise40"), f"out={work / 'scratch' / name}", "recipe=erm"]
    for title, part in PARTS.items():
        shared.append(f"parts.{part}=true")
        results = (scores(work, "cifar-cpu", *shared, *own, *settings) for own in COLUMNS.values())
        yield [title, *(f"{result['balanced_top1']:.1f} ({result['few']:.0f})" for result in results)]


if __name__ == "__main__":
    print_table(["Parts", *COLUMNS], rows(**vars(parser(__doc__).parse_intermixed_args())))
