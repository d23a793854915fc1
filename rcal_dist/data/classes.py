"""From labels as they were typed to numbered classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.dataset import MANIFEST, UNKNOWN, Dataset
from rcal_dist.data.text_rows import read_text
from rcal_dist.errors import OptionError, UserError, some_of

MAX_CLASSES, LONGEST_NAME = 100_000, 2000
CASE_REMEDY = "Give {} a file that lists one of them to join them, or all to keep them apart."


def read_classes(path: Path) -> list[str]:
    """The names in a file with one on each line, or another dataset's."""
    if (path / MANIFEST).exists():
        return Dataset(path).classes
    return parse_classes(read_text(path))


def parse_classes(text: str) -> list[str]:
    return tell_apart([line.strip() for line in text.splitlines() if line.strip()])


def tell_apart(names: list[str]) -> list[str]:
    """A repeated name gets its position added: ImageNet has two classes called "crane"."""
    repeats = Counter(names)
    return [f"{name} ({number})" if repeats[name] > 1 else name for number, name in enumerate(names)]


def normal_form(label: str) -> str:
    """One name has several spellings: macOS decomposes é, and pandas writes 3 as 3.0 beside a gap."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", label))


def number_classes(
    labels: Iterable[str], listed: list[str] | None, positions: bool = False, remedy: str = CASE_REMEDY
) -> tuple[list[str], dict[str, int]]:
    """The class names, and the number of each label that is one of them. UNKNOWN stands for no label.

    Without a list, each distinct label is a class. With one, a label is a name, in any letter case,
    or a position in the list. Numbers are taken for names if any name is a number, unless `positions`.
    """
    distinct = set(labels)
    missing = meaning_no_label(distinct, two_signs=listed is None)
    names = _sorted_names(distinct - missing, remedy) if listed is None else listed
    check_count(names)
    numbers = dict.fromkeys(missing, UNKNOWN) | match_names(distinct, names)
    if listed is not None and (positions or not any(name.isdecimal() for name in names)):
        places = {str(number): number for number in range(len(names))}
        numbers |= {label: places[form] for label in distinct if (form := normal_form(label)) in places}
    return names, numbers


def check_count(names: list[str]) -> None:
    if len(names) > MAX_CLASSES:
        raise UserError(f"{len(names):,} classes are more than the limit of {MAX_CLASSES:,}.")
    if len(longest := max(names, key=len, default="")) > LONGEST_NAME:
        raise UserError(
            f"The label that starts {longest[:40]!r} has {len(longest):,} characters, and the limit is "
            f"{LONGEST_NAME:,}. Is that the right column, and are its quotation marks closed?"
        )


def match_names(labels: Iterable[str], names: list[str]) -> dict[str, int]:
    """The number of each label that is one of the names, or another spelling of just one."""
    numbers = {name: number for number, name in enumerate(names)}
    forms, cases = _grouped(names, normal_form), _grouped(names, any_case)
    matched = {}
    for label in set(labels):
        matches = [label] if label in numbers else forms.get(normal_form(label)) or cases.get(any_case(label))
        if matches and len(matches) == 1:
            matched[label] = numbers[matches[0]]
    return matched


def class_members(labels: NDArray[np.integer], num_classes: int) -> list[NDArray[np.intp]]:
    """Each class's ids, in rising order. Unlabelled images are in none."""
    ends = np.cumsum(np.bincount(labels - UNKNOWN, minlength=num_classes + 1))
    return np.split(np.argsort(labels, kind="stable"), ends[:-1])[1:]


def refuse_unlisted(labels: Iterable[str], numbers: dict[str, int], remedy: str = "") -> None:
    if unlisted := sorted(set(labels) - {""} - numbers.keys()):
        raise UserError(f"These labels are not in the list of classes: {some_of(unlisted)}. {remedy}".strip())


def meaning_no_label(labels: set[str], two_signs: bool) -> set[str]:
    """An empty cell; −1, unless the classes are signs or other negative numbers; and NaN among numbers."""
    forms = {label: any_case(label) for label in labels}
    others = set(forms.values()) - {"", "-1", "nan"}
    missing = {""}
    if others and all(form.isdecimal() for form in others):
        missing.add("nan")
    if not (two_signs and others == {"1"}) and not any(re.fullmatch(r"-\d+", form) for form in others):
        missing.add("-1")
    return {label for label, form in forms.items() if form in missing}


def _sorted_names(labels: set[str], remedy: str) -> list[str]:
    spellings = _grouped(sorted(labels), normal_form).values()
    names = sorted(unicodedata.normalize("NFC", min(group, key=len)) for group in spellings)
    for group in _grouped(names, any_case).values():
        if len(group) > 1:
            raise OptionError(f"The labels {some_of(group)} differ only in letter case.", remedy, "classes")
    if all(normal_form(name).isdecimal() for name in names):
        return sorted(names, key=lambda name: int(normal_form(name)))
    return names


def any_case(label: str) -> str:
    return normal_form(label).casefold()


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups
