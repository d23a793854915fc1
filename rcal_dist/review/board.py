"""The review as it stands: the decisions, kept in step with their file, and the lists made from them."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.class_map import ClassChange
from rcal_dist.data.decisions.store import Store
from rcal_dist.data.decisions.verdicts import DROPPED, UNDECIDED, Ids, Verdicts
from rcal_dist.review.likeness import Likeness
from rcal_dist.review.listing import Listing
from rcal_dist.review.random_check import RandomCheck
from rcal_dist.review.review_data import ReviewData
from rcal_dist.review.steps import images_of
from rcal_dist.review.words import Words
from rcal_dist.storage.ledger import fingerprint

RECENT = 50


class Board:
    def __init__(self, review: ReviewData) -> None:
        self.review, self.store = review, Store(review.decisions, writable=True)
        self.likeness = Likeness(review.embeddings, review.groups_file) if review.embeddings else None
        self.words, self._seen = Words.of_run(review.folder), self.store.foreign_changes
        self._set_up()

    @cached_property
    def random_check(self) -> RandomCheck:
        return RandomCheck(self.review, self.verdicts)

    def refresh(self) -> None:
        """Take in what another process has decided."""
        if self._seen != (changes := self.store.foreign_changes):
            self._seen = changes
            if not self._follow_classes():
                self.verdicts.update()

    def decide(
        self, ids: Ids, seen: Ids, labels: NDArray[np.integer], sampled: bool
    ) -> tuple[int | None, Ids, Ids]:
        """Give each image a class or DROPPED, unless it was decided otherwise since the action `seen`.

        Returns the action, the ids that may have changed, and those that were skipped for that reason.
        """
        revision = self.revision
        with self.store.transaction():
            self.refresh()
            agreed = (self.verdicts.action[ids] == seen) | (self.verdicts.decided[ids] == labels)
            fresh = agreed & (self.revision == revision)
            action = self.verdicts.add(ids[fresh], labels[fresh], sampled) if fresh.any() else None
            if sampled:
                self.random_check.begin()
        return action, self.verdicts.update(self.verdicts.hashes[ids]), ids[~fresh]

    def skip(self, image: int) -> int:
        with self.store.transaction():
            self.random_check.begin()
            return self.store.skip(self.verdicts.hashes[image].view(np.int64).item())

    def change_class(self, change: ClassChange, merge: bool) -> int:
        with self.store.transaction():
            self.refresh()
            self.verdicts.class_map.check(change, merge)
            action = self.store.change_class(change)
        self._follow_classes()
        return action

    def undo(self, action: int) -> Ids | None:
        """The ids that may have changed. None if it was undone already."""
        with self.store.transaction():
            stood = self.store.undo(action)
        self._follow_classes()
        return self.verdicts.update(images_of(self.store, action)) if stood else None

    def progress(self) -> dict[str, Any]:
        """The errors that are left are the sum of the open images' scores."""
        verdicts, is_open = self.verdicts, self.verdicts.open
        ids = np.flatnonzero(verdicts.decided != UNDECIDED)
        ids = ids[np.argsort(verdicts.time[ids], kind="stable")[-RECENT:]]
        changed = (verdicts.decided[ids] == DROPPED) | (verdicts.decided[ids] != verdicts.given[ids])
        left = self.listing.found["score"] @ (is_open & (verdicts.given >= 0)).astype(np.float32)
        return verdicts.counts() | {
            "left": round(float(left)),
            "flagged": int(np.count_nonzero(self.listing.flagged & is_open)),
            "recent": [int(changed.sum()), len(ids)],
        }

    def _follow_classes(self) -> bool:
        if changed := self.store.class_changes() != self.verdicts.class_map.changes:
            self._set_up()
        return changed

    def _set_up(self) -> None:
        self.verdicts = Verdicts(self.review.dataset, self.store, self.review.class_table)
        self.listing = Listing(self.review, self.verdicts, self.likeness, self.words)
        # The page names classes by their numbers, which mean something else after a change.
        self.revision = fingerprint([self.verdicts.classes, self.verdicts.class_map.changes])
        vars(self).pop("random_check", None)
