"""Which of an image's exact copies is which, after files were renamed, moved, copied or deleted."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from rcal_dist.data.decisions.store import Decision, File
from rcal_dist.storage.ledger import file_number


class Row(NamedTuple):
    id: int  # In the dataset.
    key: str
    label: str | None


Sign = Callable[[File | Row], Hashable]
SAME_FILE: tuple[Sign, ...] = (lambda each: (each.key, each.label), lambda each: each.key)
RENAMED: tuple[Sign, ...] = (
    lambda each: (posixpath.basename(each.key), each.label),
    lambda each: posixpath.basename(each.key),
    lambda each: each.label,
    lambda each: None,
)


def match(files: Sequence[File], rows: Sequence[Row], decisions: Mapping[int, Decision]) -> dict[int, Row]:
    """The row of each file that is still there, by its id. All have one hash.

    If files are missing and it is not plain which, those that were dropped are taken to be the deleted ones.
    """

    def rank(file: File) -> int:
        return 1 if file.id not in decisions else 2 if decisions[file.id].label is None else 0

    found: dict[int, Row] = {}
    files, rows = _pair(sorted(files, key=rank), rows, SAME_FILE, found)
    if wanted := sum(rank(file) < 2 for file in files):
        files = files[: max(wanted, len(rows))]
    _pair(files, rows, RENAMED, found)
    return found


def as_files(image: int, rows: Sequence[Row], files: Sequence[File], found: Mapping[int, Row]) -> list[File]:
    """The file to store for each of the rows. `found` is what `match` gave."""
    known, taken, stored = {row.id: file for file, row in found.items()}, {file.id for file in files}, []
    for row in rows:
        numbers = (file_number(image, row.key, row.label, attempt) for attempt in itertools.count())
        number = known[row.id] if row.id in known else next(each for each in numbers if each not in taken)
        taken.add(number)
        stored.append(File(image, number, row.key, row.label))
    return stored


def _pair(
    files: Sequence[File], rows: Sequence[Row], signs: Sequence[Sign], found: dict[int, Row]
) -> tuple[Sequence[File], Sequence[Row]]:
    """Add pairs to `found` by each sign in turn. Returns what is left over."""
    for sign in signs:
        if not (files and rows):
            break
        waiting = defaultdict(list)
        for row in reversed(rows):
            waiting[sign(row)].append(row)
        found |= {file.id: waiting[sign(file)].pop() for file in files if waiting[sign(file)]}
        files = [file for file in files if file.id not in found]
        rows = sorted(itertools.chain(*waiting.values()))
    return files, rows
