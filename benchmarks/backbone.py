"""rcal+ with a pretrained backbone trained, against it frozen and against a balanced loss with mixup.

python -m benchmarks.backbone DATA WORK
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.runs import packed, parser, print_table, scores

# Set, labels, image size, epochs with the backbone trained.
CASES = [
    ("clothing", "noise40", 64, 6),
    ("clothing", "noise40", 64, 12),
    ("cifar10-lt", "human40", 64, 2),
    ("cifar10-lt", "human40", 64, 4),
    ("cifar10-lt", "human40", 64, 12),
]
PEER = ["recipe=erm", "parts.balanced_loss=true", "parts.mixup=true"]


def rows(data: Path, work: Path, settings: list[str]) -> Iterator[list[object]]:
    for name, column, size, epochs in CASES:
        frozen = [
            *packed(data, work, name, column),
            "model.name=resnet18.a1_in1k",
            f"data.image_size={size}",
            f"out={work / 'backbone' / name}",
        ]
        trained = [
            *frozen,
            "finetune.freeze_backbone=false",
            f"finetune.epochs={epochs}",
            "finetune.batch_size=64",
        ]
        variants = frozen, trained + PEER, trained, [*trained, "parts.strong_augmentation=false"]
        results = [scores(work, "quickstart", *own, *settings) for own in variants]
        yield [name, column, size, epochs, *(result["balanced_top1"] for result in results)]


if __name__ == "__main__":
    variants = ["rcal+, frozen", "Balanced loss + mixup", "rcal+", "… without strong augmentation"]
    header = ["Set", "Labels", "Pixels", "Epochs", *variants]
    print_table(header, rows(**vars(parser(__doc__).parse_intermixed_args())))
