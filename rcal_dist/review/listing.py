"""Which images a screen shows, and in what order."""

from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt

from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.data.decisions.verdicts import DROPPED, UNDECIDED, Ids, Verdicts
from rcal_dist.errors import UserError
from rcal_dist.review.findings import in_todays_classes
from rcal_dist.review.likeness import Likeness
from rcal_dist.review.priority import DOUBTFUL, in_order, is_suspect
from rcal_dist.review.review_data import ReviewData
from rcal_dist.review.words import Results, Words
from rcal_dist.storage.quality_file import KINDS

TYPICAL, PAIRS = 8, 50


class Filter(BaseModel):
    kind: Literal[
        "suspect",
        "new",
        "unflagged",
        "mislabelled",
        "outlier",
        "duplicate",
        "group",
        "unlabelled",
        "blank",
        "tiny",
        "blurry",
        "all",
    ] = "suspect"
    state: Literal["open", "keep", "relabel", "drop", "decided", "any"] = "open"
    order: Literal["priority", "surest"] = "priority"
    label: NonNegativeInt | None = None
    suggested: NonNegativeInt | None = None
    like: NonNegativeInt | None = None  # An image's id.
    cluster: NonNegativeInt | None = None  # Of the `label`.
    words: str | None = Field(None, min_length=1, max_length=200)
    reach: Literal["matches", "closest"] = "matches"  # Of the search for `words`.


class Listing:
    def __init__(
        self, review: ReviewData, verdicts: Verdicts, likeness: Likeness | None, words: Words | None
    ) -> None:
        self.review, self.verdicts, self.likeness, self.words = review, verdicts, likeness, words
        self.found = found = in_todays_classes(review.findings, review.audited_classes, verdicts)
        self.labels, self.new = verdicts.given, np.isin(verdicts.hashes, review.new)
        self.order = in_order(self.labels, found, len(verdicts.classes))
        self.flagged = found["mislabelled"] | found["outlier"]
        self.suspect = is_suspect(self.labels, found)
        likely = found["alternative_probability"] > np.maximum(found["outlier_probability"], DOUBTFUL / 2)
        self.suggested = np.where(
            likely, found["alternative_label"], UNKNOWN
        )  # A class that is worth naming.
        self._clusters: dict[int, list[Ids]] = {}
        # A group of duplicates is numbered by the id of one member. −1 is no group.
        original, copies = self.found["duplicate_of"], _first_copies(verdicts)
        self.group = np.where(original >= 0, original, copies)
        self.group[original[original >= 0]] = original[original >= 0]

    @cached_property
    def things(self) -> NDArray[np.int32]:
        """As `group`, for the shots of one thing."""
        first = self.found["group"]
        return np.where((first >= 0) & (np.bincount(first + 1)[first + 1] > 1), first, -1)

    def sets(self, kind: str) -> NDArray[np.int32] | None:
        """If this kind of list shows images side by side: each one's set, or −1."""
        return self.group if kind == "duplicate" else self.things if kind == "group" else None

    def page(self, query: Filter, start: int, size: int) -> tuple[Ids, int, int | None]:
        """Up to `size` matching ids from position `start`, their total, and the next page's start."""
        order = self._order(query)
        places = np.flatnonzero(self._matching(query)[order])
        first = int(places.searchsorted(start))
        following = int(places[first + size]) if first + size < len(places) else None
        return order[places[first : first + size]].astype(np.intp), len(places), following

    def all(self, query: Filter) -> Ids:
        return self.page(query, 0, len(self.labels))[0]

    def clusters(self, label: int) -> list[Ids]:
        if label not in self._clusters:
            rows = self.review.rows[self.labels == label]
            rows = np.sort(rows[rows >= 0])
            self._clusters[label] = (
                [self._ids[each] for each in self._require_likeness().clusters(rows)] if len(rows) else []
            )
        return self._clusters[label]

    def search(self, words: str) -> Results:
        if not self.words:
            raise UserError("To search by words, the run must read the class names: add text.enabled=true.")
        return self.words.search(words)

    def typical(self, label: int, besides: int = -1) -> Ids:
        """The trusted images of a label, the surest first."""
        ids = np.flatnonzero((self.verdicts.labels == label) & (self.labels == label))
        ids = ids[(ids != besides) & (~self.suspect[ids] | (self.verdicts.decided[ids] == label))]
        return ids[np.argsort(self.found["score"][ids], kind="stable")[:TYPICAL]]

    def pairs(self) -> list[dict[str, int]]:
        """The labels and suggestions that most often go together, among the open suspects."""
        ids = np.flatnonzero(self.suspect & self.verdicts.open & (self.suggested >= 0) & (self.labels >= 0))
        size = len(self.verdicts.classes)
        codes = self.labels[ids].astype(np.int64) * size + self.suggested[ids]
        pairs, counts = np.unique(codes, return_counts=True)
        return [
            {
                "label": int(pairs[place] // size),
                "suggested": int(pairs[place] % size),
                "count": int(counts[place]),
            }
            for place in np.argsort(-counts, kind="stable")[:PAIRS]
        ]

    @cached_property
    def _ids(self) -> Ids:
        """The image's id for each row of the embeddings, or −1."""
        ids = np.full(self._require_likeness().count + 1, -1)
        ids[self.review.rows] = np.arange(len(self.labels))
        return ids[:-1]

    @cached_property
    def _surest(self) -> NDArray[np.int32]:
        steps = ((1 - self.found["score"]) * (2**16 - 1)).astype(np.uint16)  # These sort in linear time.
        return np.argsort(steps, kind="stable").astype(np.int32)

    def _side_by_side(self, sets: NDArray[np.int32]) -> Ids:
        """Sets whose labels disagree come first."""
        ids = np.flatnonzero(sets >= 0)
        group = sets[ids]
        agree = ~np.isin(group, group[self.labels[ids] != self.labels[group]])
        return ids[np.lexsort((group, agree))]

    def _require_likeness(self) -> Likeness:
        if not self.likeness:
            raise UserError(
                f"Images cannot be compared: {self.review.folder} has no embeddings that match its findings. "
                "Run the audit again."
            )
        return self.likeness

    def _order(self, query: Filter) -> NDArray[Any]:
        if query.words:
            ids = self._ids[getattr(self.search(query.words), query.reach)]
            return ids[ids >= 0]
        if query.like is not None:
            likeness = self._require_likeness()
            if query.like >= len(self.labels) or (row := self.review.rows[query.like]) < 0:
                raise UserError(
                    "This run did not embed that image, so it cannot be compared. Choose another."
                )
            among = (
                self._ids >= 0
                if query.label is None
                else (self._ids >= 0) & (self.labels[self._ids] == query.label)
            )
            return self._ids[likeness.nearest(row, among)]
        if query.cluster is not None and query.label is not None:
            return np.concatenate([np.zeros(0, np.intp), *self.clusters(query.label)[query.cluster :][:1]])
        if (sets := self.sets(query.kind)) is not None:
            return self._side_by_side(sets)
        return self.order if query.order == "priority" else self._surest

    def _matching(self, query: Filter) -> NDArray[np.bool_]:
        found, labels, decided = self.found, self.labels, self.verdicts.decided
        kinds = {
            "suspect": lambda: self.suspect | (decided != UNDECIDED),
            "unflagged": lambda: ~self.flagged,
            "new": lambda: self.new,
            "mislabelled": lambda: found["mislabelled"],
            "outlier": lambda: found["outlier"],
            "unlabelled": lambda: labels == UNKNOWN,
        }
        states = {
            "open": lambda: self.verdicts.open,
            "keep": lambda: (decided == labels) & (decided != DROPPED),
            "relabel": lambda: (decided >= 0) & (decided != labels),
            "drop": lambda: decided == DROPPED,
            "decided": lambda: decided != UNDECIDED,
        }
        matching = states[query.state]() if query.state in states else ~self.verdicts.without_class
        if query.kind in kinds:
            matching &= kinds[query.kind]()
        if query.label is not None:
            matching &= labels == query.label
        if query.suggested is not None:
            matching &= self.suggested == query.suggested
        if query.kind in KINDS:
            matching &= found["quality"] == KINDS.index(query.kind)
        if (sets := self.sets(query.kind)) is not None:  # A duplicate means nothing without its original.
            return np.isin(sets, sets[matching & (sets >= 0)])
        return matching


def _first_copies(verdicts: Verdicts) -> NDArray[np.int32]:
    """[N]: for each image that has exact copies, one of them; else −1."""
    order, hashes = verdicts.by_hash
    repeats, first = np.flatnonzero(hashes[1:] == hashes[:-1]), np.full(len(order), -1, np.int32)
    places = np.union1d(repeats, repeats + 1)
    first[order[places]] = order[hashes.searchsorted(hashes[places])]
    return first
