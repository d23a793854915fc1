"""A person's decisions on images, in SQLite: by image hash, with their history. No row is ever deleted."""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rcal_dist.errors import UserError

FORMAT_VERSION, APPLICATION_ID = 1, 0x7263616C  # "rcal"
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS actions (
    id INTEGER PRIMARY KEY, time REAL NOT NULL, sampled INTEGER NOT NULL, undone REAL
);
CREATE TABLE IF NOT EXISTS decisions (
    action INTEGER NOT NULL REFERENCES actions, hash INTEGER NOT NULL, key TEXT NOT NULL,
    was TEXT, label TEXT, PRIMARY KEY (hash, action)
);
CREATE INDEX IF NOT EXISTS by_action ON decisions (action);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
SKIPS = "CREATE TABLE IF NOT EXISTS skips (hash INTEGER PRIMARY KEY, time REAL NOT NULL)"
ANSWERED = "SELECT hash FROM actions JOIN decisions ON id = action WHERE sampled AND undone IS NULL"
# Beside max(), SQLite takes the other columns from the row that has the maximum.
CURRENT = """
SELECT hash, key, was, label, max(action), time FROM decisions JOIN actions ON id = action
WHERE undone IS NULL {} GROUP BY hash ORDER BY action
"""


class Decision(NamedTuple):
    hash: int  # As a signed integer, which is all that SQLite has.
    key: str
    was: str | None  # The label that the image had.
    label: str | None  # None drops it.
    action: int = 0
    time: float = 0

    @property
    def verdict(self) -> str:
        return "drop" if self.label is None else "keep" if self.label == self.was else "relabel"


class Shown(NamedTuple):
    """The hashes of the images that the random check has shown, whatever was decided elsewhere."""

    answered: NDArray[np.uint64]
    skipped: NDArray[np.uint64]


def hashes_of(decisions: Iterable[Decision]) -> NDArray[np.uint64]:
    return np.array([decision.hash for decision in decisions], np.int64).view(np.uint64)


class Decisions:
    """Use it from one thread at a time. Other processes may use the file meanwhile."""

    def __init__(self, path: Path, create: bool = False) -> None:
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not path.is_file():
            raise UserError(f"{path} does not exist. `rcal review RUN` makes it.")
        try:
            self.db = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            self.db.execute("PRAGMA synchronous = EXTRA")
            if create and not self._pragma("schema_version"):
                self.db.executescript(SCHEMA)
            ours = self._pragma("application_id") == APPLICATION_ID
        except sqlite3.Error as error:
            raise UserError(f"{path} cannot be opened as rcal's decisions: {error}.") from None
        if not ours:
            raise UserError(f"{path} does not hold rcal's decisions.")
        if self._pragma("user_version") > FORMAT_VERSION:
            raise UserError(f"{path} is in a newer format. Upgrade rcal to open it.")

    @property
    def foreign_changes(self) -> int:
        """Changes whenever another process has written."""
        return self._pragma("data_version")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """On disk once the block has ended."""
        self.db.execute("BEGIN IMMEDIATE")
        with self.db:
            yield

    def current(self, touched_by: int | None = None) -> list[Decision]:
        """Each image's latest decision that stands, oldest first: of all images, or those of one action."""
        some = "AND hash IN (SELECT hash FROM decisions WHERE action = ?)"
        rows = (
            self.db.execute(CURRENT.format(some), [touched_by])
            if touched_by
            else self.db.execute(CURRENT.format(""))
        )
        return [Decision(*row) for row in rows]

    def add(self, decisions: Iterable[Decision], sampled: bool) -> int:
        """As one action, whose number is returned."""
        action = self.db.execute(
            "INSERT INTO actions VALUES (NULL, ?, ?, NULL)", [time.time(), sampled]
        ).lastrowid
        assert action
        rows = ((action, *decision[:4]) for decision in decisions)
        self.db.executemany("INSERT OR REPLACE INTO decisions VALUES (?, ?, ?, ?, ?)", rows)
        return action

    def skip(self, image: int) -> None:
        """The random check has shown it, and the person could not tell."""
        self.db.execute(SKIPS)
        self.db.execute("INSERT OR IGNORE INTO skips VALUES (?, ?)", [image, time.time()])

    def shown(self) -> Shown:
        def hashes(query: str) -> NDArray[np.uint64]:
            return np.unique(np.array([row[0] for row in self.db.execute(query)], np.int64).view(np.uint64))

        has_skips = self.db.execute("SELECT 1 FROM sqlite_master WHERE name = 'skips'").fetchone()
        answered = hashes(ANSWERED)
        return Shown(
            answered, hashes(f"SELECT hash FROM skips EXCEPT {ANSWERED}") if has_skips else answered[:0]
        )

    def undo(self, action: int) -> NDArray[np.uint64]:
        """Returns the images that it touched."""
        self.db.execute(
            "UPDATE actions SET undone = ? WHERE id = ? AND undone IS NULL", [time.time(), action]
        )
        rows = self.db.execute("SELECT hash FROM decisions WHERE action = ?", [action])
        return np.array([row[0] for row in rows], np.int64).view(np.uint64)

    def last_action(self) -> int | None:
        return self.db.execute("SELECT max(id) FROM actions WHERE undone IS NULL").fetchone()[0]

    def history(self, image: int) -> list[tuple[float, str | None, bool]]:
        """The time, the label and whether it was undone, of each decision on an image."""
        query = "SELECT time, label, undone NOTNULL FROM decisions JOIN actions ON id = action WHERE hash = ?"
        return self.db.execute(f"{query} ORDER BY action", [image]).fetchall()

    def close(self) -> None:
        self.db.close()

    def _pragma(self, name: str) -> int:
        return self.db.execute(f"PRAGMA {name}").fetchone()[0]


def read_decisions(path: Path) -> list[Decision]:
    with closing(Decisions(path)) as decisions:
        return decisions.current()


def read_shown(path: Path) -> Shown:
    with closing(Decisions(path)) as decisions:
        return decisions.shown()
