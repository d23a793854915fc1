"""The audit on anyone's embeddings, outside a run."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from numpy.typing import NDArray

from rcal_dist.config.schema import Runtime
from rcal_dist.console import warn
from rcal_dist.data.classes import class_members, meaning_no_label, number_classes
from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.data.tables import Table, read_table
from rcal_dist.distributed.world import World, alone, join
from rcal_dist.errors import UserError, some_of
from rcal_dist.ingest.embeddings import HEADINGS, KEY_HEADINGS, read_embeddings
from rcal_dist.job.neighbors import group_rows
from rcal_dist.method.audit import MAX_CLASSES, Audit
from rcal_dist.method.audit.junk import FAR_DEVIATIONS, deviations
from rcal_dist.method.audit.space import blocks
from rcal_dist.method.groups.grouping import Clues
from rcal_dist.pipeline import audit_tables as tables
from rcal_dist.stages.audit import audit
from rcal_dist.stages.lof import lof_by_class
from rcal_dist.storage import atomic
from rcal_dist.storage.layout import (
    AUDIT_INPUTS_FILE,
    AUDIT_TABLES,
    EMBEDDINGS_FILE,
    GROUPS_FILE,
    SUMMARY_FILE,
)
from rcal_dist.storage.ledger import OwnedFolder
from rcal_dist.storage.tensor_file import save_arrays

MAX_DIM = 16_384


def audit_files(
    embeddings_file: Path, labels_file: Path | None, label_column: str, out: Path
) -> dict[str, Any]:
    """Write the tables to `out`, on as many ranks as were started, and return the summary."""
    embeddings, table = read_embeddings(embeddings_file)
    if labels_file:
        beside, table = table, read_table(labels_file, [label_column, *HEADINGS])
        if beside:
            embeddings = _in_order_of(table, embeddings, beside)
    elif not (table and table.header):
        raise UserError(f"{embeddings_file} has no labels. Give a table of them after it.")
    assert table is not None
    if label_column == "label" and not table.has("label") and table.has("labels"):
        label_column = "labels"
    texts, labels_file = table.cells(table.place(label_column)), labels_file or embeddings_file
    folder, is_mapped = OwnedFolder(out), isinstance(embeddings, np.memmap)
    written = [*AUDIT_TABLES, AUDIT_INPUTS_FILE, GROUPS_FILE, *([] if is_mapped else [EMBEDDINGS_FILE])]
    folder.require(written, "Move it, or choose another --out.")
    if labels_file.resolve() in ((out / name).resolve() for name in AUDIT_TABLES):
        raise UserError(f"The result would replace {labels_file}. Choose another --out.")
    classes, numbers = number_classes(texts, None, remedy="Spell each class one way.")
    labels = np.array([numbers[text] for text in texts])
    keys = pa.array(_keys(table) or np.arange(len(labels)))
    verified = np.array(table.flags("verified"), bool) & (labels != UNKNOWN)
    _check(embeddings, labels, len(classes))
    with join(Runtime()) as world, folder.scratch() as own:
        scratch = world.all_gather_object(own)[0]
        found, lof, cells = _examine(embeddings, labels, verified, len(classes), scratch, world)

        def write() -> dict[str, Any]:
            summary = tables.write_tables(
                scratch / "tables", found, tables.Samples(keys, labels, verified, lof), classes
            )
            atomic.write_json(scratch / "tables" / SUMMARY_FILE, summary)
            if not is_mapped:  # The review page reads this form.
                atomic.write_array(scratch / "tables" / EMBEDDINGS_FILE, embeddings)
            stored = embeddings_file if is_mapped else out / EMBEDDINGS_FILE
            inputs = {"embeddings": str(stored.absolute()), "labels": str(labels_file.absolute())}
            atomic.write_json(scratch / "tables" / AUDIT_INPUTS_FILE, {"format_version": 1, **inputs})
            save_arrays(scratch / "tables" / GROUPS_FILE, {"cells": cells})
            folder.take(scratch / "tables")
            return summary

        return world.on_main(write)


def _keys(table: Table) -> list[str]:
    return next((table.cells(place) for place in map(table.find, KEY_HEADINGS) if place is not None), [])


def _in_order_of(table: Table, embeddings: NDArray[Any], beside: Table) -> NDArray[Any]:
    """If both files name the same samples, the names pair their rows."""
    wanted, own = _keys(table), pd.Index(_keys(beside))
    same = len(own) == len(embeddings) and own.is_unique and set(own) == set(wanted)
    return embeddings[own.get_indexer(wanted)] if same else embeddings


def audit_arrays(
    embeddings: NDArray[Any], given: NDArray[Any], verified: NDArray[Any]
) -> tuple[pa.Table, pa.Table]:
    """The tables of samples and of classes, in this process alone. Labels keep their type."""
    if given.ndim != 1:
        raise UserError("Expected one label for each row.")
    if verified.shape != given.shape or not np.isin(verified, [0, 1]).all():
        raise UserError("Expected `verified` as one True or False for each row.")
    labelled, labels = _has_label(given), np.full(len(given), UNKNOWN)
    verified = verified.astype(bool) & labelled
    classes, labels[labelled] = np.unique(given[labelled], return_inverse=True)
    _check(embeddings, labels, len(classes))
    with tempfile.TemporaryDirectory() as scratch:
        found, lof, _ = _examine(embeddings, labels, verified, len(classes), Path(scratch), alone())
    names, samples = (
        pa.array(classes),
        tables.Samples(pa.array(np.arange(len(labels))), labels, verified, lof),
    )
    return tables.samples_table(found, samples, names), tables.classes_table(found, labels, names)


def _has_label(given: NDArray[Any]) -> NDArray[np.bool_]:
    """None and NaN are no label, and nor is what the commands take for none, such as "" and −1."""
    present = pd.Series(given).dropna().astype(str)
    missing = meaning_no_label(set(present), two_signs=True)
    return np.isin(np.arange(len(given)), present.index[~present.isin(missing)])


def _check(embeddings: NDArray[Any], labels: NDArray[np.integer], num_classes: int) -> None:
    if embeddings.ndim != 2 or embeddings.dtype.kind not in "fiu" or not embeddings.size:
        raise UserError(f"Expected embeddings as [N, D] numbers, not {embeddings.dtype} {embeddings.shape}.")
    if len(labels) != len(embeddings):
        raise UserError(f"There are {len(embeddings):,} embeddings but {len(labels):,} labels.")
    if not num_classes:
        raise UserError("No row has a label.")
    if num_classes > MAX_CLASSES or embeddings.shape[1] > MAX_DIM:
        raise UserError(
            f"The audit takes at most {MAX_CLASSES:,} classes and {MAX_DIM:,} dimensions, "
            f"not {num_classes:,} and {embeddings.shape[1]:,}."
        )


def _examine(
    embeddings: NDArray[Any],
    labels: NDArray[np.integer],
    verified: NDArray[np.bool_],
    num_classes: int,
    scratch: Path,
    world: World,
) -> tuple[Audit, NDArray[np.float32], NDArray[np.integer]]:
    lengths = torch.zeros(len(labels), dtype=torch.float64)
    for rows, z in blocks(embeddings, world.own_rows(len(labels))):
        lengths[rows] = z.norm(dim=1, dtype=torch.float64)
    lengths = world.all_reduce_sum(lengths)
    if len(bad := (~lengths.isfinite()).nonzero()):
        raise UserError(f"Row {int(bad[0])} of the embeddings holds NaN or infinity.")
    lof = lof_by_class(embeddings, class_members(labels, num_classes), scratch, world)
    broken = _is_broken(lengths, labels) & ~verified & (embeddings.shape[1] > 1)
    if (broken | (labels == UNKNOWN)).all():
        raise UserError("All the labelled rows of the embeddings are zeros.")
    groups, cells = group_rows(embeddings, Clues(labels, [np.arange(len(labels))]), scratch, world)
    found = audit(embeddings, labels, num_classes, world, verified=verified, groups=groups, junk=broken)
    if len(ids := np.flatnonzero(broken)):
        warn(
            "These rows of the embeddings are zeros, or far longer than the others under their label, and "
            f"count as outliers: {some_of(ids.tolist())}."
        )
    return found, lof, cells


def _is_broken(lengths: torch.Tensor, labels: NDArray[np.integer]) -> NDArray[np.bool_]:
    """The audit compares directions, so it would miss these. Scripts write zeros for unreadable files."""
    usual = pd.Series(lengths.numpy()).groupby(labels).transform("median").to_numpy()
    relative = lengths / torch.tensor(usual).clamp_min(1e-30)
    return ((lengths == 0) | (deviations(relative, among=relative) > FAR_DEVIATIONS)).numpy()
