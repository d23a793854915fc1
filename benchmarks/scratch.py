"""From scratch: rcal+ beside one audit before training.

python -m benchmarks.scratch DATA WORK
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.runs import packed, parser, print_table, scores

CASES = [
    ("cifar10-lt", "noise40"),
    ("cifar10-lt", "human40"),
    ("cifar10-lt", "junk30"),
    ("cifar100-lt", "noise40"),
]
ONE_AUDIT = ["parts.teacher=false"]
SHORT = ["finetune.epochs=10", "finetune.batch_size=128"]


def given(data: Path, work: Path, name: str, column: str) -> list[str]:
    """All of a set's runs share one pretraining, which sees no junk."""
    run = work / "scratch" / name
    if column != "junk30":
        return [*packed(data, work, name, column), f"out={run}"]
    junk = f"data.train={data / 'web-noise' / 'cifar10-junk30.csv'}"
    return [*packed(data, work, name, "clean"), junk, f"pretrain.reuse={run}", f"out={run}-junk"]


def rows(data: Path, work: Path, settings: list[str]) -> Iterator[list[object]]:
    for name, column in CASES:
        shared = [*given(data, work, name, column), *settings]
        results = [scores(work, "cifar-cpu", *shared, *own) for own in (ONE_AUDIT + SHORT, ONE_AUDIT, [])]
        yield [name, column, *(result["balanced_top1"] for result in results)]


if __name__ == "__main__":
    header = ["Set", "Labels", "One audit, 10 epochs", "One audit", "rcal+"]
    print_table(header, rows(**vars(parser(__doc__).parse_intermixed_args())))
