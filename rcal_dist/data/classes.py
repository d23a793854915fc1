"""From labels as they were typed to numbered classes."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.dataset import MANIFEST, Dataset
from rcal_dist.data.tables import read_text
from rcal_dist.errors import UserError, some_of

MAX_CLASSES = 100_000
CASE_REMEDY = "Give --classes a file that lists one of them to join them, or all to keep them apart."


def read_classes(path: Path) -> list[str]:
    """The names in a file with one on each line, or another dataset's."""
    if (path / MANIFEST).exists():
        return Dataset(path).classes
    return parse_classes(read_text(path))


def parse_classes(text: str) -> list[str]:
    """A repeated name gets its position added: ImageNet has two classes called "crane"."""
    names = [line.strip() for line in text.splitlines() if line.strip()]
    repeats = Counter(names)
    return [f"{name} ({number})" if repeats[name] > 1 else name for number, name in enumerate(names)]


def number_classes(
    labels: Iterable[str], listed: list[str] | None, positions: bool = False, remedy: str = CASE_REMEDY
) -> tuple[list[str], dict[str, int]]:
    """The class names, and the number of each label that is one of them.

    Without a list, each distinct label is a class. With one, a label is a name, in any letter case,
    or a position in the list. Numbers are taken for names if any name is a number, unless `positions`.
    """
    distinct = set(labels) - {""}
    names = _sorted_names(distinct, remedy) if listed is None else listed
    if len(names) > MAX_CLASSES:
        raise UserError(f"{len(names):,} classes are more than the limit of {MAX_CLASSES:,}.")
    numbers = match_names(distinct, names)
    if listed is not None and (positions or not any(name.isdecimal() for name in names)):
        numbers |= {str(number): number for number in range(len(names)) if str(number) in distinct}
    return names, numbers


def match_names(labels: Iterable[str], names: list[str]) -> dict[str, int]:
    """The number of each label that is one of the names, or differs from just one in letter case."""
    numbers, spellings = {name: number for number, name in enumerate(names)}, _spellings(names)
    return {
        label: numbers[matches[0]]
        for label in set(labels)
        if len(matches := [label] if label in numbers else spellings.get(label.casefold(), [])) == 1
    }


def class_members(labels: NDArray[np.integer], num_classes: int) -> list[NDArray[np.intp]]:
    """Each class's ids, in rising order."""
    ends = np.cumsum(np.bincount(labels, minlength=num_classes))
    return np.split(np.argsort(labels, kind="stable"), ends[:-1])


def refuse_unlisted(labels: Iterable[str], numbers: dict[str, int], remedy: str = "") -> None:
    if unlisted := sorted(set(labels) - {""} - numbers.keys()):
        raise UserError(f"These labels are not in the list of classes: {some_of(unlisted)}. {remedy}".strip())


def _sorted_names(labels: set[str], remedy: str) -> list[str]:
    for spellings in _spellings(sorted(labels)).values():
        if len(spellings) > 1:
            raise UserError(f"The labels {some_of(spellings)} differ only in letter case. {remedy}")
    if all(label.isdecimal() for label in labels):
        return sorted(labels, key=lambda label: (int(label), label))
    return sorted(labels)


def _spellings(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[name.casefold()].append(name)
    return groups
