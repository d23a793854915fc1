"""Embeddings as people hold and save them. Nothing is unpickled."""

import re
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors
import safetensors.torch
import torch
from numpy.typing import NDArray

from rcal_dist.data import tables
from rcal_dist.data.tables import Table
from rcal_dist.errors import UserError, some_of
from rcal_dist.ingest import label_columns

USUAL_NAMES = "embeddings", "embedding", "features", "vectors"
KEY_HEADINGS = "key", "path", "filenames", "filename", "file_name", "filepath", "paths", "keys"
HEADINGS = *KEY_HEADINGS, *label_columns.USUAL_HEADINGS, *USUAL_NAMES, "verified"
PICKLES = ".pt", ".pth", ".pkl", ".pickle", ".joblib", ".bin"
UNPICKLE = (
    "rcal never opens pickles, which can run code. Load it yourself, and save the numbers with `numpy.save`."
)


class Embeddings(NamedTuple):
    matrix: NDArray[Any]
    beside: Table | None = None  # What else the file has for each row, such as labels.


def as_array(values: Any) -> NDArray[Any]:
    """From a tensor of any type and device, a DataFrame, or a sequence of rows. A memory map stays one."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy()
    if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        return as_array(torch.stack(values))
    array = np.asarray(values)
    if array.dtype == object and array.ndim == 1 and len(array) and np.ndim(array[0]):
        return np.stack(list(map(as_array, array)))
    return array


def read_embeddings(path: Path) -> Embeddings:
    suffix = path.suffix.lower()
    if suffix in PICKLES:
        raise UserError(f"{path} is a pickle. {UNPICKLE}")
    try:
        if suffix == ".npz":
            with np.load(path) as archive:
                return _from_arrays(path, dict(archive))
        if suffix == ".safetensors":
            return _from_arrays(path, {k: as_array(x) for k, x in safetensors.torch.load_file(path).items()})
        if suffix in tables.PARQUET:
            return _from_parquet(path)
        if suffix in tables.TABLE_SUFFIXES:
            return _from_table(_read_table(path))
        return Embeddings(np.lib.format.open_memmap(path, mode="r"))
    except UserError:
        raise
    except (ValueError, zipfile.BadZipFile, safetensors.SafetensorError, pa.ArrowException) as error:
        remedy = (
            UNPICKLE
            if "object" in str(error).lower()
            else "Give a .npy, .npz, .safetensors, Parquet or CSV file."
        )
        raise UserError(f"{path} is not a {suffix} file of numbers: {error}. {remedy}") from None


def _from_arrays(path: Path, arrays: dict[str, NDArray[Any]]) -> Embeddings:
    matrix = arrays[_the_one(path, [name for name, array in arrays.items() if array.ndim == 2])]
    beside = {name: array for name, array in arrays.items() if array.shape == (len(matrix),)}
    return Embeddings(matrix, tables.from_arrow(str(path), pa.table(beside)))


def _from_parquet(path: Path) -> Embeddings:
    schema = pq.read_schema(path)
    lists = [
        f.name for f in schema if pa.types.is_nested(f.type) and pa.types.is_floating(f.type.field(0).type)
    ]
    if not lists:
        names = _numbered([f.name for f in schema]) or [
            f.name for f in schema if pa.types.is_floating(f.type)
        ]
        names = names or [_the_one(path, [])]
        matrix = np.stack([column.to_numpy() for column in pq.read_table(path, columns=names).columns], 1)
    else:
        names = [_the_one(path, lists)]
        matrix = _from_lists(path, pq.read_table(path, columns=names)[0])
    others = [name for name in tables.plain_columns(schema) if name not in names]
    return Embeddings(matrix, tables.from_arrow(str(path), pq.read_table(path, columns=others)))


def _read_table(path: Path) -> Table:
    """`numpy.savetxt` writes no header."""
    table = tables.read_as(path, dialect := tables.find_dialect(path, HEADINGS))
    is_data = any(re.fullmatch(r"-?\d*\.\d+(e[-+]?\d+)?", heading) for heading in table.header)
    return tables.read_as(path, dialect._replace(header_line=None)) if is_data else table


def _from_table(table: Table) -> Embeddings:
    if names := _numbered(table.header):
        matrix = np.stack(
            [table.columns[table.place(name)].cast(pa.float32()).to_numpy() for name in names], 1
        )
    else:
        lists = [
            name
            for name, cells in zip(table.header, table.columns, strict=True)
            if len(cells) and str(cells[0]).startswith("[")
        ]
        names = [_the_one(table.name, lists)]
        cells = pc.utf8_trim(table.columns[table.place(names[0])], "[] ")
        matrix = _from_lists(
            table.name, pc.split_pattern_regex(cells, r"[\s,]+").cast(pa.list_(pa.float32()))
        )
    others = [place for place, name in enumerate(table.header) if name not in names]
    return Embeddings(
        matrix, Table(table.name, [table.header[i] for i in others], [table.columns[i] for i in others])
    )


def _numbered(headings: list[str]) -> list[str]:
    """The largest family of columns such as embedding_0, embedding_1, …"""
    families = defaultdict(list)
    for heading in headings:
        if found := re.fullmatch(r"(.*?)(\d+)", heading):
            families[found[1]].append((int(found[2]), heading))
    largest = max((family for family in families.values() if len(family) > 1), key=len, default=[])
    return [heading for _, heading in sorted(largest)]


def _from_lists(path: object, column: pa.ChunkedArray) -> NDArray[Any]:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if len(odd := np.flatnonzero(lengths != lengths[:1])):
        raise UserError(
            f"{path}: row {odd[0]} has {lengths[odd[0]]} numbers, and the first has {lengths[0]}."
        )
    return pc.list_flatten(column).to_numpy().reshape(len(column), -1)


def _the_one(path: object, names: list[str]) -> str:
    chosen = [name for name in names if name.casefold() in USUAL_NAMES] or names
    if not chosen:
        raise UserError(
            f"{path} holds no embeddings: no matrix, no column of lists, and no numbered columns."
        )
    if len(chosen) > 1:
        raise UserError(
            f"The embeddings of {path} could be {some_of(chosen)}. Call the right one `embeddings`."
        )
    return chosen[0]
