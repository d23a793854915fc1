"""Tables as people save them (CSV, list files, JSON lines, Parquet, spreadsheets), with all cells as text."""

import csv
import itertools
import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import python_calamine as calamine

from rcal_dist.data.text_rows import EARLY_ROWS, Row, check_file, header_place, read_rows, read_text
from rcal_dist.errors import UserError, some_of

PARQUET, JSON_LINES = (".parquet", ".pq"), (".jsonl", ".ndjson")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", *JSON_LINES, *PARQUET, *SPREADSHEETS)
MAX_SPREADSHEET_BYTES = 2**28
CELLS_AT_ONCE = 2**18
YES, NO = {"true", "t", "yes", "y", "x", "1", "1.0"}, {"false", "f", "no", "n", "", "nan", "0", "0.0"}


@dataclass(frozen=True)
class Table:
    """A column is known by its place, since headings can repeat or be empty."""

    name: str
    header: list[str]
    columns: list[pa.ChunkedArray]

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def find(self, heading: str) -> int | None:
        """In any letter case."""
        places = [place for place, cell in enumerate(self.header) if cell.casefold() == heading.casefold()]
        if len(places) > 1:
            raise UserError(f"{self.name} has {len(places)} columns called {heading!r}. Rename all but one.")
        return places[0] if places else None

    def place(self, heading: str) -> int:
        if (place := self.find(heading)) is None:
            raise UserError(
                f"{self.name} has no column {heading!r}. Its columns are: {some_of(self.header) or 'none'}."
            )
        return place

    def cells(self, place: int) -> list[str]:
        return self.columns[place].to_pylist()

    def distinct(self, place: int, most: int | None = None) -> list[str]:
        """The cells that are not empty, or `most` of them from all parts of the table."""
        cells = pc.unique(self.columns[place])
        step = math.ceil(len(cells) / most) if most else 1
        return [cell for cell in cells[:: step or 1].to_pylist() if cell]

    def flags(self, heading: str) -> list[bool]:
        """All false if there is no such column."""
        if (place := self.find(heading)) is None:
            return [False] * len(self)
        if unclear := sorted(cell for cell in self.distinct(place) if cell.casefold() not in YES | NO):
            raise UserError(
                f"{self.name}: the column {heading!r} takes true or false, not {some_of(unclear, 3)}."
            )
        return [cell.casefold() in YES for cell in self.cells(place)]

    def without_header(self) -> Self:
        """For a table whose first row turns out to be data. Its columns are numbered from 1."""
        pairs = zip(self.header, self.columns, strict=True)
        columns = [pa.chunked_array([[cell], *column.chunks], pa.string()) for cell, column in pairs]
        return replace(self, header=[str(place + 1) for place in range(len(columns))], columns=columns)


def read_table(path: Path, expected: Collection[str], sheet: str | None = None) -> Table:
    """`expected` holds likely headings, which tell the header from titles. Empty rows are passed over."""
    suffix, expected = path.suffix.lower(), {heading.casefold() for heading in expected}
    try:
        if suffix in PARQUET:
            check_file(path, math.inf)
            return from_arrow(str(path), pq.read_table(path, columns=plain_columns(pq.read_schema(path))))
        if suffix in JSON_LINES:
            return _from_rows(path, _json_rows(path), expected)
        if suffix in SPREADSHEETS:
            return _from_rows(path, _sheet_rows(path, sheet), expected)
        separator, rows = read_rows(path, expected)
        return _from_rows(path, rows, expected, f" Put quotes around cells that contain {separator!r}.")
    except (csv.Error, pa.ArrowException, calamine.CalamineError) as error:
        raise UserError(f"{path} cannot be read as a table: {error}") from None


def plain_columns(schema: pa.Schema) -> list[str]:
    """Those with one number or one piece of text a row."""
    others = pa.types.is_nested, pa.types.is_binary, pa.types.is_large_binary
    return [field.name for field in schema if not any(is_other(field.type) for is_other in others)]


def from_arrow(name: str, table: pa.Table) -> Table:
    def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
        text = pc.utf8_trim_whitespace(column.cast(pa.string()))
        return pc.if_else(pc.is_null(column, nan_is_null=True), "", text)

    return Table(name, [heading.strip() for heading in table.column_names], list(map(as_text, table.columns)))


def _from_rows(path: Path, rows: Iterator[Row], expected: Collection[str], remedy: str = "") -> Table:
    early = list(itertools.islice(rows, EARLY_ROWS))
    if not early:
        return Table(str(path), [], [])
    place = header_place([cells for _, cells in early], expected)
    header = early[place or 0][1]
    rows = (
        row for row in itertools.chain(early[(place or 0) + 1 :], rows) if row[1] != header or place is None
    )
    pieces: list[list[pa.Array]] = [[] for _ in header]
    while batch := list(itertools.islice(rows, CELLS_AT_ONCE // len(header) + 1)):
        for line, cells in batch:
            if any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line}: {len(cells)} cells under {len(header)} headings.{remedy}"
                )
        columns = itertools.zip_longest(header, *(cells for _, cells in batch), fillvalue="")
        for piece, column in zip(pieces, columns, strict=False):
            piece.append(pa.array(column[1:], pa.string()))
    table = Table(str(path), header, [pa.chunked_array(piece, pa.string()) for piece in pieces])
    return table.without_header() if place is None else table


def _json_rows(path: Path) -> Iterator[Row]:
    records = []
    for line, text in enumerate(read_text(path).split("\n"), 1):
        try:
            records += [{**json.loads(text)}] if text.strip() else []
        except (ValueError, TypeError):
            raise UserError(f"{path}, line {line}: expected one JSON object on each line.") from None
    header = list(dict.fromkeys(name for record in records for name in record))
    yield from [(0, header)] if header else []
    for line, record in enumerate(records, 1):
        yield line, [_text(record.get(name)) for name in header]


def _sheet_rows(path: Path, sheet: str | None) -> Iterator[Row]:
    check_file(path, MAX_SPREADSHEET_BYTES)
    with calamine.CalamineWorkbook.from_path(path) as book:
        filled = [name for name in book.sheet_names if book.get_sheet_by_name(name).start]
        if sheet not in filled if sheet else len(filled) > 1:
            raise UserError(f"{path} has the sheets {some_of(filled)}. Choose one with --sheet.")
        values = book.get_sheet_by_name(sheet or filled[0]).to_python() if filled else []
    rows = enumerate(([_text(value) for value in row] for row in values), 1)
    return (row for row in rows if any(row[1]))


def _text(value: object) -> str:
    if value is None or value != value:  # NaN is the only value that differs from itself.
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
