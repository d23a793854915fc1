"""What rcal+ costs where all labels are right: a trained backbone, beside a balanced loss alone.

python -m benchmarks.clean DATA WORK
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from benchmarks.runs import packed, parser, print_table, scores

PRETRAINED = [
    "quickstart",
    "model.name=resnet18.a1_in1k",
    "data.image_size=64",
    "data.resident=true",
    "finetune.freeze_backbone=false",
    "finetune.batch_size=64",
]
# The preset and its settings, and what the peer needs to start from the same weights.
STARTS = {"ResNet-18": (PRETRAINED, []), "MoCo": (["cifar-cpu"], ["parts.contrastive=true"])}
# Start, set, epochs, seeds.
CASES = [
    ("ResNet-18", "clothing", 12, [0, 1, 2]),
    ("ResNet-18", "cifar10-lt", 4, [0, 1]),
    ("ResNet-18", "cifar100-lt", 4, [0]),
    ("MoCo", "cifar10-lt", 36, [1, 2]),
]
BALANCED_LOSS = ["recipe=erm", "parts.balanced_loss=true"]


def rows(data: Path, work: Path, settings: list[str]) -> Iterator[list[object]]:
    for start, name, epochs, seeds in CASES:
        own, of_peer = STARTS[start]
        shared = [*own, *packed(data, work, name, "clean"), f"finetune.epochs={epochs}", *settings]
        runs = [
            [*shared, f"seed={seed}", f"out={work / 'clean' / f'{start}-{name}-{seed}'}"] for seed in seeds
        ]
        results = [
            [scores(work, *run, *recipe)["balanced_top1"] for run in runs]
            for recipe in (BALANCED_LOSS + of_peer, [])
        ]
        yield [start, name, epochs, *map(with_seeds, results)]


def with_seeds(results: list[float]) -> str:
    return f"{mean(results):.1f} ({', '.join(f'{result:.1f}' for result in results)})"


if __name__ == "__main__":
    header = ["Start", "Set", "Epochs", "Balanced loss", "rcal+"]
    print_table(header, rows(**vars(parser(__doc__).parse_intermixed_args())))
