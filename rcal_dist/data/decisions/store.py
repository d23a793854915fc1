"""The decisions in SQLite, with their history. An action is undone by a mark, and never deleted."""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.class_map import ClassChange
from rcal_dist.errors import UserError
from rcal_dist.storage import migrate

Hashes = NDArray[np.uint64]

FORMAT_VERSION, APPLICATION_ID = 2, 0x7263616C  # "rcal"
TICK = 1e-4  # Seconds. An action's time is unique, and names it in every copy of the file.
SCHEMA = (
    "CREATE TABLE actions (id INTEGER PRIMARY KEY, time REAL NOT NULL UNIQUE, sampled INTEGER NOT NULL, "
    "undone REAL, all_copies INTEGER NOT NULL DEFAULT 0)",
    "CREATE TABLE files (hash INTEGER NOT NULL, id INTEGER PRIMARY KEY, key TEXT NOT NULL, label TEXT)",
    "CREATE TABLE decisions (action INTEGER NOT NULL REFERENCES actions, hash INTEGER NOT NULL, "
    "key TEXT NOT NULL, was TEXT, label TEXT, file INTEGER REFERENCES files, PRIMARY KEY (action, file))",
    "CREATE TABLE classes (action INTEGER PRIMARY KEY REFERENCES actions, was TEXT, name TEXT NOT NULL)",
    "CREATE TABLE skips (action INTEGER PRIMARY KEY REFERENCES actions, hash INTEGER NOT NULL)",
    "CREATE TABLE draws (hash INTEGER PRIMARY KEY, rate REAL NOT NULL)",
    "CREATE INDEX files_by_hash ON files (hash)",
    "CREATE INDEX decisions_by_hash ON decisions (hash)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
STANDING = "JOIN actions ON id = action WHERE undone IS NULL"
ANSWERED = f"SELECT hash FROM decisions {STANDING} AND sampled"
AMONG = "AND hash IN (SELECT value FROM json_each(?))"


class File(NamedTuple):
    """A decided file or an exact copy of one, as it was last seen."""

    hash: int  # As a signed integer, which is all that SQLite has.
    id: int
    key: str
    label: str | None


class Decision(NamedTuple):
    hash: int
    key: str
    was: str | None  # Its label in the source.
    label: str | None  # None drops it.
    file: int
    action: int = 0
    time: float = 0
    all_copies: bool = False

    @property
    def verdict(self) -> str:
        return "drop" if self.label is None else "keep" if self.label == self.was else "relabel"


class Shown(NamedTuple):
    """What the random check has shown, whatever was decided elsewhere, and how it has drawn."""

    answered: Hashes
    skipped: Hashes
    candidates: Hashes  # Sorted.
    rates: NDArray[np.float64]  # Of the candidates.

    @classmethod
    def nothing(cls) -> Self:
        none = np.zeros(0, np.uint64)
        return cls(none, none, none, np.zeros(0))

    @property
    def seen(self) -> Hashes:
        return np.concatenate([self.answered, self.skipped])


def unsigned(hashes: Iterable[int]) -> Hashes:
    return np.fromiter(hashes, np.int64).view(np.uint64)


class Store:
    """Use it from one thread at a time. Other processes may use the file meanwhile."""

    def __init__(self, path: Path | None, writable: bool = False) -> None:
        """Unless it is `writable`, this is a copy in memory. Without a path, it is empty."""
        if path and writable:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif path and not path.is_file():
            raise UserError(f"{path} does not exist. `rcal review RUN` makes it.")
        try:
            self.db = _connect(path if path and writable else ":memory:")
            if path and not writable:
                with closing(_connect(path)) as original:
                    original.backup(self.db)
            self.db.execute("PRAGMA synchronous = EXTRA")
            with self.transaction():
                self._prepare(path, create=writable or not path)
        except sqlite3.Error as error:
            raise UserError(f"{path} cannot be opened as rcal's decisions: {error}.") from None

    @property
    def foreign_changes(self) -> int:
        """Changes whenever another process has written."""
        return self._pragma("data_version")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Every change is made in one. It is on disk once the block has ended."""
        self.db.execute("BEGIN IMMEDIATE")
        with self.db:
            yield

    def current(self, hashes: Hashes | None = None) -> list[Decision]:
        """Each file's latest decision that stands, oldest first."""
        # Beside max(), SQLite takes the other columns from the row that has the maximum.
        columns = "hash, key, was, label, file, action, max(time), all_copies"
        query = f"SELECT {columns} FROM decisions {STANDING} {{}} GROUP BY file ORDER BY time, hash, key"
        return [Decision(*row) for row in self._among(query, hashes)]

    def files(self, hashes: Hashes | None = None) -> list[File]:
        return [File(*row) for row in self._among("SELECT * FROM files WHERE true {}", hashes)]

    def class_changes(self) -> list[ClassChange]:
        rows = self.db.execute(f"SELECT was, name FROM classes {STANDING} ORDER BY time")
        return [ClassChange(*row) for row in rows]

    def shown(self) -> Shown:
        queries = ANSWERED, f"SELECT hash FROM skips {STANDING} EXCEPT {ANSWERED}"
        answered, skipped = (np.unique(unsigned(row[0] for row in self.db.execute(each))) for each in queries)
        draws = self.db.execute("SELECT hash, rate FROM draws ORDER BY hash < 0, hash").fetchall()
        return Shown(
            answered, skipped, unsigned(row[0] for row in draws), np.array([row[1] for row in draws])
        )

    def last_time(self) -> float:
        return self.db.execute("SELECT max(time) FROM actions").fetchone()[0] or 0

    def add(self, files: Iterable[File], decisions: Iterable[Decision], sampled: bool) -> int:
        """As one action, whose number is returned. `files` are the decided ones and their copies."""
        action = self._new_action(sampled)
        self.db.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?)", files)
        rows = ((action, *decision[:5]) for decision in decisions)
        self.db.executemany("INSERT OR REPLACE INTO decisions VALUES (?, ?, ?, ?, ?, ?)", rows)
        return action

    def change_class(self, change: ClassChange) -> int:
        self.db.execute("INSERT INTO classes VALUES (?, ?, ?)", [action := self._new_action(False), *change])
        return action

    def skip(self, image: int) -> int:
        """The random check has shown it, and the person could not tell."""
        self.db.execute("INSERT INTO skips VALUES (?, ?)", [action := self._new_action(True), image])
        return action

    def fix_rates(self, hashes: Hashes, rates: NDArray[np.floating]) -> None:
        """An image keeps its first rate in the random check, or the answers so far would be no sample."""
        rows = zip(hashes.view(np.int64).tolist(), rates.tolist(), strict=True)
        self.db.executemany("INSERT OR IGNORE INTO draws VALUES (?, ?)", rows)

    def undo(self, action: int) -> bool:
        """Whether it stood until now."""
        query = "UPDATE actions SET undone = ? WHERE id = ? AND undone IS NULL"
        return bool(self.db.execute(query, [time.time(), action]).rowcount)

    def take_from(self, other: "Store") -> int:
        """Add the actions that this file lacks, and follow the other's undoing. Returns how many changed."""
        own, changed = dict(self.db.execute("SELECT time, id FROM actions")), 0
        self.db.executemany("INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?)", other.files())
        self.fix_rates(*other.shown()[2:])
        for theirs, *row in other.db.execute("SELECT id, time, sampled, undone, all_copies FROM actions"):
            if row[0] in own:
                changed += bool(row[2]) and self.undo(own[row[0]])
                continue
            changed += 1
            action = self.db.execute("INSERT INTO actions VALUES (NULL, ?, ?, ?, ?)", row).lastrowid
            for table in "decisions", "classes", "skips":
                for _, *cells in other.db.execute(f"SELECT * FROM {table} WHERE action = ?", [theirs]):
                    self.db.execute(f"INSERT INTO {table} VALUES (?{', ?' * len(cells)})", [action, *cells])
        return changed

    def close(self) -> None:
        self.db.close()

    def _prepare(self, path: Path | None, create: bool) -> None:
        if create and not self.db.execute("SELECT 1 FROM sqlite_master").fetchone():
            for statement in SCHEMA:
                self.db.execute(statement)
        if self._pragma("application_id") != APPLICATION_ID:
            raise UserError(f"{path} does not hold rcal's decisions.")
        if self._pragma("user_version") > FORMAT_VERSION:
            raise UserError(f"{path} is in a newer format. Upgrade rcal to open it.")
        if self._pragma("user_version") < FORMAT_VERSION:
            migrate.decisions(self.db, SCHEMA, TICK)

    def _new_action(self, sampled: bool) -> int:
        now = max(time.time(), self.last_time() + TICK)
        return (
            self.db.execute("INSERT INTO actions VALUES (NULL, ?, ?, NULL, 0)", [now, sampled]).lastrowid or 0
        )

    def _among(self, query: str, hashes: Hashes | None) -> sqlite3.Cursor:
        if hashes is None:
            return self.db.execute(query.format(""))
        return self.db.execute(query.format(AMONG), [json.dumps(hashes.view(np.int64).tolist())])

    def _pragma(self, name: str) -> int:
        return self.db.execute(f"PRAGMA {name}").fetchone()[0]


def _connect(path: Path | str) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
