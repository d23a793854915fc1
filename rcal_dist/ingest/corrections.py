"""Datasets with a person's corrections, from the review page or a table. They share their source's shards.

Each holds `uncorrected/`: all the images that there were, as they were first labelled. The audit reads that,
because without its plainest errors a set would look clean.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.class_map import ClassMap
from rcal_dist.data.dataset import UNKNOWN, Dataset, content_hash, fingerprint, is_dataset, named_after, owned
from rcal_dist.data.decisions.store import Shown
from rcal_dist.data.decisions.verdicts import DROPPED, UNDECIDED, Verdicts
from rcal_dist.errors import UserError
from rcal_dist.ingest.derive import write_subset
from rcal_dist.storage import atomic
from rcal_dist.storage.ledger import file_digest

SHOWN_FILES = "sampled.npy", "undecidable.npy", "candidates.npy", "rates.npy"
UNCORRECTED = "uncorrected"

Labels = NDArray[np.int32]
Mask = NDArray[np.bool_]


def correct(
    source: Dataset,
    folder: Path,
    decided: Labels,
    spare: Mask,
    classes: list[str],
    undecided: tuple[Labels, Mask] | None = None,
) -> Dataset:
    """A decided image is verified or left out, and so are its `spare` copies. Arrays are by the source's ids.

    `undecided` are other labels for the rest, and which of them are verified.
    """
    labels, verified = undecided or (source.labels, source.column("verified"))
    labels, verified = np.where(decided >= 0, decided, labels), verified | (decided >= 0)
    ids = np.flatnonzero((decided != DROPPED) & ~spare)
    if not len(ids) or (len(source.labelled) and (labels[ids] == UNKNOWN).all()):
        raise UserError("The corrections leave no image with a label.")
    dataset = write_subset(source, folder, ids, labels, source.column("truth"), verified, classes)
    whole = uncorrected(source)
    first, trusted, rows = whole.labels.copy(), whole.column("verified").copy(), rows_in(whole, source)
    unchecked = ids[~verified[ids]]
    first[rows[unchecked]], trusted[rows[unchecked]] = labels[unchecked], False
    everything = np.arange(len(whole))
    write_subset(whole, folder / UNCORRECTED, everything, first, whole.column("truth"), trusted, classes)
    return dataset


def apply_decisions(mapped: Dataset, verdicts: Verdicts, shown: Shown, prefix: Path) -> Dataset:
    """`mapped` is their source after the class map."""
    ids = rows_in(verdicts.source, mapped)
    decided, spare = verdicts.decided[ids], verdicts.spare[ids]
    if (decided == UNDECIDED).all() and not spare.any() and not len(shown.seen):
        return mapped
    folder = _named(prefix, mapped, [decided, spare, *shown])
    dataset = correct(mapped, folder, decided, spare, mapped.classes)
    for name, column in zip(SHOWN_FILES, shown, strict=True):
        with owned(folder).writing(name) as temporary:
            atomic.write_array(temporary, column)
    return dataset


def apply_class_map(source: Dataset, class_map: ClassMap, prefix: Path, saved: Mask | None = None) -> Dataset:
    """The images of a dropped class are left out, but for those that a decision has `saved`."""
    numbers = class_map.apply(np.arange(len(source.classes), dtype=np.int32))[0]
    if class_map.classes == source.classes and (numbers == np.arange(len(numbers))).all():
        return source
    left_out = class_map.apply(source.labels)[1]
    ids = np.flatnonzero(~left_out if saved is None else ~left_out | saved)
    if not len(ids):
        raise UserError(f"data.class_map drops every image of {source.folder}.")

    def write(dataset: Dataset, folder: Path, ids: NDArray[np.intp]) -> Dataset:
        labels, truth = (class_map.apply(dataset.column(name))[0] for name in ("label", "truth"))
        verified = dataset.column("verified") & (labels != UNKNOWN)
        return write_subset(dataset, folder, ids, labels, truth, verified, class_map.classes)

    mapped = write(source, _named(prefix, source, [ids, numbers], class_map.classes), ids)
    if (whole := uncorrected(source)) is not source:
        in_a_class = np.flatnonzero(~class_map.apply(whole.labels)[1])
        write(whole, mapped.folder / UNCORRECTED, np.union1d(in_a_class, rows_in(whole, mapped)))
    return mapped


def uncorrected(dataset: Dataset) -> Dataset:
    return Dataset(folder) if is_dataset(folder := dataset.folder / UNCORRECTED) else dataset


def first_labels(whole: Dataset, corrected: Dataset) -> tuple[Labels, Mask]:
    """By the ids of `corrected`: each label in `whole`, and whether it came as verified and still stands."""
    ids = rows_in(whole, corrected)
    return whole.labels[ids], whole.column("verified")[ids] & (whole.labels[ids] == corrected.labels)


def shown_in_check(dataset: Dataset) -> Shown:
    stored = zip((dataset.folder / name for name in SHOWN_FILES), Shown.nothing(), strict=True)
    return Shown._make(np.load(path) if path.exists() else none for path, none in stored)


def rows_in(source: Dataset, subset: Dataset) -> NDArray[np.intp]:
    """The ids in `source` of a dataset that was made from it."""
    if len(source) == len(subset):
        ids = np.arange(len(source))
    else:
        places = (
            each.column("shard").astype(np.int64) << 42 | each.column("offset") for each in (source, subset)
        )
        ids = np.searchsorted(next(places), next(places)).clip(max=len(source) - 1)
    if not np.array_equal(source.column("hash")[ids], subset.column("hash")):
        raise UserError(f"{source.folder} has changed since the run read it. Run it again, with `rcal run`.")
    return ids


def _named(prefix: Path, source: Dataset, arrays: list[NDArray[np.generic]], *more: object) -> Path:
    indexes = [file_digest(each.folder / "index.parquet") for each in (source, uncorrected(source))]
    contents = [content_hash(np.ascontiguousarray(each).data) for each in arrays]
    return named_after(
        prefix, fingerprint([source.shards_from(prefix), indexes, source.classes, contents, *more])
    )
