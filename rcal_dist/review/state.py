"""The current decisions, by the dataset's ids, kept in step with their file."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rcal_dist.data.dataset import Dataset
from rcal_dist.data.decisions import Decision, Decisions, hashes_of
from rcal_dist.ingest.decided import UNDECIDED, class_numbers

Ids = NDArray[np.intp]


class State:
    def __init__(self, dataset: Dataset, store: Decisions) -> None:
        self.dataset, self.store, self.hashes = dataset, store, dataset.column("hash")
        self.keys: pa.ChunkedArray = dataset.table(["key"])["key"]
        self._by_hash = self.hashes.argsort().astype(np.int32)
        self._sorted = self.hashes[self._by_hash]
        self.decided = np.full(len(dataset), UNDECIDED, np.int32)  # Or a class, or DROPPED.
        self.action = np.zeros(len(dataset), np.int32)  # The action that decided each image, or 0.
        self._seen: int | None = None
        self.refresh()

    @property
    def open(self) -> NDArray[np.bool_]:
        """The images that are neither decided nor verified in the dataset."""
        return (self.decided == UNDECIDED) & ~self.dataset.column("verified")

    @property
    def labels(self) -> NDArray[np.int32]:
        """The labels after the decisions. A dropped image has none."""
        return np.where(self.decided == UNDECIDED, self.dataset.labels, self.decided)

    def first_copies(self) -> NDArray[np.int32]:
        """[N]: for each image that has exact copies, one of them; else −1."""
        repeats, first = (
            np.flatnonzero(self._sorted[1:] == self._sorted[:-1]),
            np.full(len(self.hashes), -1, np.int32),
        )
        places = np.union1d(repeats, repeats + 1)
        first[self._by_hash[places]] = self._by_hash[self._sorted.searchsorted(self._sorted[places])]
        return first

    def refresh(self) -> None:
        """Take in what another process has decided."""
        if self._seen != (changes := self.store.foreign_changes):
            self._seen = changes
            self._set(slice(None), self.store.current())

    def decide(
        self, ids: Ids, seen: Ids, labels: NDArray[np.integer], sampled: bool
    ) -> tuple[int | None, Ids, int]:
        """Give each image a class or DROPPED, unless its `action` is no longer the one `seen`.

        Returns the action, the ids that changed, and how many were skipped for that reason.
        """
        with self.store.transaction():
            self.refresh()
            fresh = self.action[ids] == seen
            ids, labels, names = ids[fresh], labels[fresh], [*self.dataset.classes, None]
            columns = self.hashes[ids].view(np.int64).tolist(), [self.keys[i].as_py() for i in ids.tolist()]
            decisions = [
                Decision(image, key, names[was], names[label])
                for image, key, was, label in zip(*columns, self.dataset.labels[ids], labels, strict=True)
            ]
            action = self.store.add(decisions, sampled) if decisions else None
        return action, self._reload(self.hashes[ids], action), int((~fresh).sum())

    def undo(self, action: int) -> Ids:
        with self.store.transaction():
            touched = self.store.undo(action)
        return self._reload(touched, action)

    def ids_of(self, hashes: NDArray[np.uint64]) -> tuple[Ids, Ids]:
        """The ids of all images with these hashes, and each one's position in `hashes`."""
        starts, ends = (self._sorted.searchsorted(hashes, side) for side in ("left", "right"))
        places = np.repeat(np.arange(len(hashes)), ends - starts)
        within = np.arange(len(places)) - np.searchsorted(places, places)
        return self._by_hash[starts[places] + within].astype(np.intp), places

    def _reload(self, hashes: NDArray[np.uint64], action: int | None) -> Ids:
        ids = self.ids_of(np.unique(hashes))[0]
        self._set(ids, self.store.current(action) if action else [])
        return ids

    def _set(self, cleared: Ids | slice, decisions: Sequence[Decision]) -> None:
        self.decided[cleared], self.action[cleared] = UNDECIDED, 0
        ids, places = self.ids_of(hashes_of(decisions))
        self.decided[ids] = class_numbers(decisions, self.dataset.classes)[places]
        self.action[ids] = np.array([decision.action for decision in decisions], np.int32)[places]
