"""Classes that are renamed, merged, dropped or added: by `data.class_map`, and in the review page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.classes import any_case
from rcal_dist.data.csv_output import as_typed
from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.data.tables import read_table
from rcal_dist.errors import UserError


class ClassChange(NamedTuple):
    """A rename, or a merge if `name` is a class already."""

    was: str | None  # None adds a class.
    name: str


def read_class_map(path: Path | None) -> dict[str, str | None]:
    """Old name → new name, or None for a class that is dropped."""
    if not path:
        return {}
    if not path.is_file():
        raise UserError(f"data.class_map: {path} is not a file.")
    table, found = read_table(path, ["from", "to"]), dict[str, str | None]()
    columns = (map(as_typed, table.cells(table.place(heading))) for heading in ("from", "to"))
    for old, new in zip(*columns, strict=True):
        if new and not old:
            raise UserError(f"{path}: the row that leads to {new!r} has nothing under `from`.")
        if old and found.setdefault(old, new or None) != (new or None):
            raise UserError(f"{path} has rows for {old!r} that disagree. Keep one.")
    return found


class ClassMap:
    """Any name that a class has ever had leads to today's, so old decisions and new folders agree."""

    def __init__(
        self, source: Sequence[str], table: Mapping[str, str | None], changes: Sequence[ClassChange] = ()
    ) -> None:
        self.source, self.table, self.changes = source, table, list(changes)
        spellings = Counter(map(any_case, source))
        self._by_case = {name for name in source if spellings[any_case(name)] > 1}
        self._table = self._checked(table)
        names = [*map(self.name_of, source), *(self.name_of(name) for was, name in changes if was is None)]
        self._numbers: dict[str, int] = {}
        self.classes: list[str] = []
        own = {self._key(name): name for name, new in zip(source, names, strict=False) if name == new}
        for name in filter(None, names):
            if self._numbers.setdefault(key := self._key(name), len(self.classes)) == len(self.classes):
                self.classes.append(own.get(key, name))

    def name_of(self, name: str) -> str | None:
        """None if the class is dropped."""
        new = self._table.get(self._key(name), name)
        for change in self.changes:
            if new and change.was and self._key(change.was) == self._key(new):
                new = change.name
        return new and self._table.get(self._key(new), new)

    def number_of(self, name: str) -> int:
        """Its place in `classes`, or UNKNOWN."""
        return self._numbers.get(self._key(new), UNKNOWN) if (new := self.name_of(name)) else UNKNOWN

    def apply(self, labels: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """The source's labels in the new numbering, and which of them are of a class that is dropped."""
        new = np.array([*map(self.number_of, self.source), UNKNOWN], np.int32)[labels]
        return new, (new == UNKNOWN) & (labels != UNKNOWN)

    def check(self, change: ClassChange, merge: bool) -> None:
        """Refuse a change after which a name would have two meanings."""
        own = self.number_of(change.was) if change.was else UNKNOWN
        target, now = self.number_of(change.name), self.name_of(change.name)
        if merge:
            if target in (own, UNKNOWN):
                raise UserError("Choose another class to merge it into.")
        elif self._key(change.name) in self._table and now != change.name:
            raise UserError(f"data.class_map has a row for {change.name!r}. Change it there.")
        elif target not in (own, UNKNOWN) or change.name == change.was:
            taken = (
                "is a class already"
                if self._key(now or "") == self._key(change.name)
                else f"now means {now!r}"
            )
            raise UserError(f"{change.name!r} {taken}. Choose another name, or merge the two.")

    def _key(self, name: str) -> str:
        """Letter case counts only where it tells two of the source's classes apart."""
        return name if name in self._by_case else any_case(name)

    def _checked(self, table: Mapping[str, str | None]) -> dict[str, str | None]:
        found: dict[str, str | None] = {}
        for old, new in table.items():
            if found.setdefault(self._key(old), new) != new:
                raise UserError(f"data.class_map has rows for {old!r} that disagree. Keep one.")
        for old, new in table.items():
            if new and self._key(onward := found.get(self._key(new), new) or "") != self._key(new):
                raise UserError(
                    f"data.class_map turns {old!r} into {new!r}, and also "
                    f"{f'turns that into {onward!r}' if onward else 'drops that'}. Give each row its "
                    "final name, and do not use an old name for another class."
                )
        return found
