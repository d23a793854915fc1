"""What the stored decisions mean for a dataset's images today, and which of them no longer apply."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rcal_dist.data.class_map import ClassMap
from rcal_dist.data.dataset import UNKNOWN, Dataset
from rcal_dist.data.decisions.matching import Row, as_files, match
from rcal_dist.data.decisions.store import Decision, File, Hashes, Store, unsigned

Ids = NDArray[np.intp]

UNDECIDED, DROPPED = -2, -1


class Lapsed(NamedTuple):
    decision: Decision
    reason: str


class Copies(NamedTuple):
    """The files that are stored under one hash, and the dataset's rows that have it."""

    hash: int
    files: list[File]
    rows: list[Row]
    found: dict[int, Row]  # By the file's id.


def spare_copies(
    hashes: Hashes, decided: NDArray[np.integer], time: NDArray[np.floating]
) -> NDArray[np.bool_]:
    """Of a picture that a person has labelled, one file is used: that of the latest decision."""
    labelled = np.flatnonzero(decided >= 0)
    labelled = labelled[np.argsort(-time[labelled], kind="stable")]
    pictures, first = np.unique(hashes[labelled], return_index=True)
    spare = np.isin(hashes, pictures) & (decided != DROPPED)
    spare[labelled[first]] = False
    return spare


class Verdicts:
    """The arrays are by the source's ids, and number the classes as the class map leaves them."""

    def __init__(self, source: Dataset, store: Store, table: Mapping[str, str | None]) -> None:
        self.source, self.store, self.hashes = source, store, source.column("hash")
        self.class_map = ClassMap(source.classes, table, store.class_changes())
        self.classes = self.class_map.classes
        self.given, self._in_dropped_class = self.class_map.apply(source.labels)
        self.decided = np.full(len(source), UNDECIDED, np.int32)  # Or a class, or DROPPED.
        self.action, self.time = np.zeros(len(source), np.int32), np.zeros(len(source))  # Of the decision.
        self.spare = np.zeros(len(source), bool)
        self.former_classes: set[str] = set()  # Labels of decided images, which the source no longer has.
        self._lapsed: dict[int, list[tuple[Decision, str]]] = {}  # By hash. No reason: its file is gone.
        self._in_use = {name for name, n in zip(source.classes, source.class_counts, strict=True) if n}
        self.update()

    @cached_property
    def keys(self) -> pa.ChunkedArray:
        return self.source.table(["key"])["key"]

    @property
    def without_class(self) -> NDArray[np.bool_]:
        """The images of the classes that the map drops, unless a person has decided on them."""
        return self._in_dropped_class & (self.decided == UNDECIDED)

    @property
    def open(self) -> NDArray[np.bool_]:
        """The images that nothing has settled."""
        settled = self.source.column("verified") | self.spare | self._in_dropped_class
        return (self.decided == UNDECIDED) & ~settled

    @property
    def labels(self) -> NDArray[np.int32]:
        """After the decisions. A dropped image has none."""
        return np.where(self.decided == UNDECIDED, self.given, self.decided)

    def counts(self) -> dict[str, int]:
        """Of the files, by their verdict."""
        labelled, same = self.decided >= 0, self.decided == self.given
        masks = {"keep": labelled & same, "relabel": labelled & ~same, "drop": self.decided == DROPPED}
        return {verdict: int(np.count_nonzero(mask)) for verdict, mask in masks.items()}

    def lapsed(self) -> list[Lapsed]:
        """The decisions that apply to no image, oldest first."""
        pairs = sorted(
            (pair for some in self._lapsed.values() for pair in some), key=lambda pair: pair[0].time
        )
        missing = pa.array([decision.key for decision, reason in pairs if not reason], pa.string())
        reused = set(self.keys.filter(pc.is_in(self.keys, missing)).to_pylist()) if len(missing) else set()
        gone, changed = "it is no longer in the source", "its file has been edited or replaced"
        return [Lapsed(each, reason or (changed if each.key in reused else gone)) for each, reason in pairs]

    def ids_of(self, hashes: Hashes) -> tuple[Ids, Ids]:
        """The ids of all images with these hashes, and each one's position in `hashes`."""
        order, in_order = self.by_hash
        starts, ends = (in_order.searchsorted(hashes, side) for side in ("left", "right"))
        places = np.repeat(np.arange(len(hashes)), ends - starts)
        within = np.arange(len(places)) - np.searchsorted(places, places)
        return order[starts[places] + within].astype(np.intp), places

    @cached_property
    def by_hash(self) -> tuple[NDArray[np.int32], Hashes]:
        """The ids in the order of their hashes, and those."""
        order = self.hashes.argsort(kind="stable").astype(np.int32)
        return order, self.hashes[order]

    def add(self, ids: Ids, labels: NDArray[np.integer], sampled: bool = False) -> int:
        """Give each image a class or DROPPED, within a transaction of the store. `update` follows it."""
        hashes, files = np.unique(self.hashes[ids]), dict[int, File]()
        for image, stored, rows, found in self._copies(
            hashes, self.store.files(hashes), self._current(hashes)
        ):
            files |= dict(zip((row.id for row in rows), as_files(image, rows, stored, found), strict=True))
        decisions = []
        for image, label in zip(ids.tolist(), labels.tolist(), strict=True):
            file = files[image]
            # "Keep" is stored under the source's name, so that it outlasts a change of the map.
            name = (
                None
                if label == DROPPED
                else file.label
                if label == self.given[image]
                else self.classes[label]
            )
            decisions.append(Decision(file.hash, file.key, file.label, name, file.id))
        return self.store.add(files.values(), decisions, sampled)

    def update(self, hashes: Hashes | None = None) -> Ids:
        """Read the store again, for these pictures or for all that it knows. Returns their ids."""
        decisions, files = self._current(hashes), self.store.files(hashes)
        hashes = np.unique(unsigned(file.hash for file in files) if hashes is None else hashes)
        ids = self.ids_of(hashes)[0] if len(hashes) else np.zeros(0, np.intp)
        self.decided[ids], self.action[ids], self.time[ids] = UNDECIDED, 0, 0
        for copies in self._copies(hashes, files, decisions):
            self._lapsed.pop(copies.hash, None)
            self._settle(copies, decisions)
        self.spare[ids] = spare_copies(self.hashes[ids], self.decided[ids], self.time[ids])
        return ids

    def _current(self, hashes: Hashes | None) -> dict[int, Decision]:
        return {decision.file: decision for decision in self.store.current(hashes)}

    def _copies(
        self, hashes: Hashes, files: list[File], decisions: Mapping[int, Decision]
    ) -> Iterator[Copies]:
        if not len(hashes):
            return
        stored, rows, names = defaultdict(list), defaultdict(list), [*self.source.classes, None]
        for file in files:
            stored[file.hash].append(file)
        for image in self.ids_of(hashes)[0].tolist():
            rows[self.hashes[image]].append(
                Row(image, self.keys[image].as_py(), names[self.source.labels[image]])
            )
        for image, signed in zip(hashes, hashes.view(np.int64).tolist(), strict=True):
            yield Copies(signed, stored[signed], rows[image], match(stored[signed], rows[image], decisions))

    def _settle(self, copies: Copies, decisions: Mapping[int, Decision]) -> None:
        for decision in (decisions[file.id] for file in copies.files if file.id in decisions):
            row = copies.found.get(decision.file)
            outcome = self._outcome(decision, row) if row else ""
            if not (row and isinstance(outcome, int)):
                self._lapsed.setdefault(copies.hash, []).append((decision, str(outcome)))
                continue
            ids = [row.id]
            if decision.all_copies and outcome == DROPPED:
                own = {each.id for file, each in copies.found.items() if file in decisions}
                ids += [each.id for each in copies.rows if each.id not in own]
            self.decided[ids], self.action[ids], self.time[ids] = outcome, decision.action, decision.time

    def _outcome(self, decision: Decision, row: Row) -> int | str:
        """A class or DROPPED; or why the decision does not apply."""
        was, now, wanted = (
            name and self.class_map.name_of(name) for name in (decision.was, row.label, decision.label)
        )
        if decision.was != row.label and was != now and not (wanted and wanted == now):
            if not (decision.was and now) or decision.was in self._in_use:
                return (
                    f"the source has since labelled it {row.label!r}"
                    if row.label
                    else "it has lost its label"
                )
            self.former_classes.add(decision.was)  # The whole class was renamed, not this image moved.
            wanted = now if decision.verdict == "keep" else wanted
        if not wanted:
            return "data.class_map drops its class" if decision.verdict == "keep" else DROPPED
        number = self.class_map.number_of(wanted)
        return f"there is no class {wanted!r} any more" if number == UNKNOWN else number
