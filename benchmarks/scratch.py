"""From scratch: rcal+ beside one audit before training, and on clean labels beside a balanced loss.

python -m benchmarks.scratch DATA WORK
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.runs import packed, parser, print_table, scores

CASES = [
    ("cifar10-lt", "noise40"),
    ("cifar10-lt", "human40"),
    ("cifar100-lt", "noise40"),
    ("cifar10-lt", "clean"),
]
ONE_AUDIT = ["parts.teacher=false"]
BALANCED_LOSS = ["recipe=erm", "parts.contrastive=true", "parts.balanced_loss=true"]
SHORT = ["finetune.epochs=10", "finetune.batch_size=128"]  # Without a teacher, longer training can do harm.


def rows(data: Path, work: Path, settings: list[str]) -> Iterator[list[object]]:
    for name, column in CASES:
        shared = [*packed(data, work, name, column), f"out={work / 'scratch' / name}", *settings]
        peer = BALANCED_LOSS if column == "clean" else ONE_AUDIT
        results = [scores(work, "cifar-cpu", *shared, *own) for own in (peer + SHORT, peer, [])]
        yield [name, column, *(result["balanced_top1"] for result in results)]


if __name__ == "__main__":
    header = ["Set", "Labels", "Peer, 10 epochs", "Peer", "rcal+"]
    print_table(header, rows(**vars(parser(__doc__).parse_intermixed_args())))
