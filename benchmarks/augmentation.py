"""When strong augmentation pays: two networks from scratch on cifar10-lt, without it and with it.

python -m benchmarks.augmentation DATA WORK
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.runs import packed, parser, print_table, scores

# Network, epochs of MoCo, labels, epochs of fine-tuning.
CASES = [
    ("convnet6", 80, "clean", 36),
    ("convnet6", 80, "clean", 72),
    ("convnet6", 80, "noise40", 36),
    ("convnet6", 80, "noise40", 72),
    ("resnet32", 200, "noise40", 72),
]


def rows(data: Path, work: Path, settings: list[str]) -> Iterator[list[object]]:
    for network, pretraining, column, epochs in CASES:
        shared = [
            *packed(data, work, "cifar10-lt", column),
            f"model.name={network}",
            "data.train_size=24",
            f"pretrain.epochs={pretraining}",
            f"finetune.epochs={epochs}",
            f"out={work / 'augmentation' / network}",
            *settings,
        ]
        results = [
            scores(work, "cifar-cpu", *shared, f"parts.strong_augmentation={on}") for on in (False, True)
        ]
        yield [network, pretraining, column, epochs, *(result["balanced_top1"] for result in results)]


if __name__ == "__main__":
    header = ["Network", "MoCo epochs", "Labels", "Epochs", "Without", "With"]
    print_table(header, rows(**vars(parser(__doc__).parse_intermixed_args())))
