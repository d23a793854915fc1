"""A dataset with a person's corrections, from the review page or a table. It shares its source's shards."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.classes import match_names
from rcal_dist.data.dataset import UNKNOWN, Dataset, content_hash, fingerprint, is_dataset, named_after, owned
from rcal_dist.data.decisions import Decision, Shown, hashes_of
from rcal_dist.errors import UserError, some_of
from rcal_dist.ingest.derive import write_subset
from rcal_dist.storage import atomic

SHOWN_FILES, FIRST_LABELS_FILE = ("sampled.npy", "undecidable.npy"), "first_labels.npy"
BEFORE_DROPPING = "before-dropping"
UNDECIDED, DROPPED = -2, -1


def class_numbers(decisions: Sequence[Decision], classes: list[str]) -> NDArray[np.int32]:
    """Of each decision: its class, DROPPED, or UNDECIDED if the class is not among these."""
    numbers = match_names({decision.label for decision in decisions if decision.label is not None}, classes)
    found = (DROPPED if each.label is None else numbers.get(each.label, UNDECIDED) for each in decisions)
    return np.fromiter(found, np.int32, len(decisions))


def correct(
    source: Dataset,
    folder: Path,
    labels: NDArray[np.int32],
    verified: NDArray[np.bool_],
    kept: NDArray[np.bool_],
    classes: list[str],
) -> Dataset:
    """The arrays are by the source's ids. Each verified image's first label is stored, for the audit."""
    if not kept.any() or (len(source.labelled) and (labels[kept] == UNKNOWN).all()):
        raise UserError("The corrections leave no image with a label.")
    first = _first_labels(source)
    checked_now = ~(source.column("verified") & (labels == source.labels)) & (first == UNDECIDED)
    first = np.where(verified, np.where(checked_now, source.labels, first), UNDECIDED)
    ids = np.flatnonzero(kept)
    dataset = write_subset(source, folder, ids, labels, source.column("truth"), verified, classes)
    with owned(folder).writing(FIRST_LABELS_FILE) as temporary:
        atomic.write_array(temporary, first[ids])
    return dataset


def remember_dropped(source: Dataset, corrected: Dataset) -> None:
    """Inside `corrected`, as a dataset of all the images that there were. The audit reads it."""
    if len(whole := before_dropping(source)) > len(corrected):
        labels, verified = first_labels_in(whole, source)
        folder, ids = corrected.folder / BEFORE_DROPPING, np.arange(len(whole))
        write_subset(whole, folder, ids, labels, whole.column("truth"), verified, corrected.classes)


def before_dropping(dataset: Dataset) -> Dataset:
    return Dataset(folder) if is_dataset(folder := dataset.folder / BEFORE_DROPPING) else dataset


def first_labels_in(whole: Dataset, part: Dataset) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """As `before_corrections` gives them for the images of `part`, but by the ids of `whole`."""
    labels, verified, ids = whole.labels.copy(), whole.column("verified").copy(), rows_in(whole, part)
    labels[ids], verified[ids] = before_corrections(part, part)
    return labels, verified


def apply_decisions(source: Dataset, decisions: Sequence[Decision], shown: Shown, prefix: Path) -> Dataset:
    """A decided image is verified, or left out. Of its exact copies, one stays."""
    hashes, decided = source.column("hash"), hashes_of(decisions)
    _, rows, places = np.intersect1d(hashes, decided, return_indices=True)
    chosen = class_numbers(decisions, source.classes)[places]
    if lacking := {decisions[place].label for place in places[chosen == UNDECIDED]}:
        raise UserError(f"data.decisions names classes that the training set lacks: {some_of(lacking)}.")
    labels, verified, kept = source.labels.copy(), source.column("verified").copy(), ~np.isin(hashes, decided)
    labels[rows], verified[rows], kept[rows] = chosen, True, chosen != DROPPED
    contents = [content_hash(column.data) for column in (labels, verified, kept, np.concatenate(shown))]
    folder = named_after(
        prefix, fingerprint([source.shards_from(prefix), source.manifest["origin"], contents])
    )
    dataset = correct(source, folder, labels, verified, kept, source.classes)
    for name, images in zip(SHOWN_FILES, shown, strict=True):
        with owned(folder).writing(name) as temporary:
            atomic.write_array(temporary, images)
    return dataset


def before_review(source: Dataset, reviewed: Dataset) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """By the ids of `reviewed`: each first label, and whether it came as verified and still stands."""
    ids = rows_in(source, reviewed)
    return source.labels[ids], source.column("verified")[ids] & (source.labels[ids] == reviewed.labels)


def before_corrections(source: Dataset, reviewed: Dataset) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """As `before_review`, but also before `rcal relabel` verified any, if that is how `source` was made."""
    labels, trusted = before_review(source, reviewed)
    first = _first_labels(source)[rows_in(source, reviewed)]
    return np.where(first == UNDECIDED, labels, first), trusted & (first == UNDECIDED)


def shown_in_check(dataset: Dataset) -> Shown:
    paths = (dataset.folder / name for name in SHOWN_FILES)
    return Shown(*(np.load(path) if path.exists() else np.zeros(0, np.uint64) for path in paths))


def rows_in(source: Dataset, subset: Dataset) -> NDArray[np.intp]:
    """The ids in `source` of a dataset that was made from it."""
    if len(source) == len(subset):
        return np.arange(len(source))
    places = (
        each.column("shard").astype(np.int64) << 42 | each.column("offset") for each in (source, subset)
    )
    return np.searchsorted(next(places), next(places))


def _first_labels(dataset: Dataset) -> NDArray[np.int32]:
    """UNDECIDED for an image that no correction has verified."""
    path = dataset.folder / FIRST_LABELS_FILE
    return np.load(path) if path.exists() else np.full(len(dataset), UNDECIDED, np.int32)
