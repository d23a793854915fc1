"""Tables as people save them (CSV, list files, JSON lines, Parquet, spreadsheets), with all cells as text."""

import contextlib
import csv
import itertools
import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import python_calamine as calamine
from numpy.typing import NDArray

from rcal_dist.data.exports import Record, flat_record, json_records, xml_records
from rcal_dist.data.text_rows import (
    EARLY_ROWS,
    Row,
    check_file,
    find_header,
    find_separator,
    read_text,
    text_rows,
)
from rcal_dist.errors import OptionError, UserError, some_of

PARQUET, JSON_LINES = (".parquet", ".pq"), (".jsonl", ".ndjson")
EXPORTS = {".json": json_records, ".xml": xml_records}
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", *JSON_LINES, *PARQUET, *SPREADSHEETS, *EXPORTS)
MAX_SPREADSHEET_BYTES = 2**28
CELLS_AT_ONCE = 2**18
# Patterns for a cell that says yes or no. Programs write 1 as 1.0 and as 1.00e+00 too.
YES, NO = r"true|t|yes|y|x|1(\.0*)?(e\+?0+)?", r"false|f|no|n||nan|0(\.0*)?(e\+?0+)?"


class Dialect(NamedTuple):
    """How a file holds its table. Parquet and JSON lines need none of this."""

    separator: str | None = None
    sheet: str | None = None
    header_line: int | None = None  # Rows above it are titles. Without one, every row is data.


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

    def has(self, heading: str) -> bool:
        return self.find(heading) is not None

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

    def count_filled(self, place: int) -> int:
        return len(self.columns[place].filter(pc.not_equal(self.columns[place], "")))

    def answers(self, place: int) -> tuple[NDArray[np.bool_], pa.ChunkedArray]:
        """Which cells say yes, and the cells that say neither yes nor no."""
        cells = self.columns[place]
        yes, no = (pc.match_substring_regex(cells, f"^({word})$", ignore_case=True) for word in (YES, NO))
        return yes.to_numpy(), cells.filter(pc.invert(pc.or_(yes, no)))

    def flags(self, heading: str) -> list[bool]:
        """All false if there is no such column."""
        if (place := self.find(heading)) is None:
            return [False] * len(self)
        yes, others = self.answers(place)
        if unclear := pc.unique(others).to_pylist():
            raise UserError(
                f"{self.name}: the column {heading!r} takes true or false, not {some_of(unclear, 3)}."
            )
        return yes.tolist()


def read_table(path: Path, expected: Collection[str], sheet: str | None = None) -> Table:
    return read_as(path, find_dialect(path, expected, sheet))


def find_dialect(path: Path, expected: Collection[str], sheet: str | None = None) -> Dialect:
    """`expected` holds likely headings, which tell the header from titles."""
    suffix, expected = path.suffix.lower(), {heading.casefold() for heading in expected}
    if suffix in (*PARQUET, *JSON_LINES, *EXPORTS):
        return Dialect()
    with _naming(path):
        if suffix in SPREADSHEETS:
            dialect = Dialect(sheet=_choose_sheet(path, sheet))
        else:
            dialect = Dialect(separator=find_separator(read_text(path), expected))
        early = list(itertools.islice(_rows(path, dialect), EARLY_ROWS))
    header = find_header([cells for _, cells in early], expected)
    return dialect if header is None else dialect._replace(header_line=early[header][0])


def read_as(path: Path, dialect: Dialect) -> Table:
    with _naming(path):
        if path.suffix.lower() in PARQUET:
            check_file(path, math.inf)
            return from_arrow(str(path), pq.read_table(path, columns=plain_columns(pq.read_schema(path))))
        if path.suffix.lower() in JSON_LINES:
            return _read_json_lines(path)
        if path.suffix.lower() in EXPORTS:
            return _read_export(path)
        return _read_rows(path, dialect)


def plain_columns(schema: pa.Schema) -> list[str]:
    """Those with one number or one piece of text a row."""
    others = pa.types.is_nested, pa.types.is_binary, pa.types.is_large_binary
    return [field.name for field in schema if not any(is_other(field.type) for is_other in others)]


def from_arrow(name: str, table: pa.Table) -> Table:
    def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
        text = pc.utf8_trim_whitespace(column.cast(pa.string()))
        return pc.if_else(pc.is_null(column, nan_is_null=True), "", text)

    return Table(name, [heading.strip() for heading in table.column_names], list(map(as_text, table.columns)))


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (csv.Error, pa.ArrowException, calamine.CalamineError) as error:
        raise UserError(f"{path} cannot be read as a table: {error}") from None


def _read_rows(path: Path, dialect: Dialect) -> Table:
    rows = (row for row in _rows(path, dialect) if row[0] >= (dialect.header_line or 0))
    if not (first := next(rows, None)):
        return Table(str(path), [], [])
    header = first[1] if dialect.header_line else [""] * len(first[1])
    # Files that were joined repeat their header.
    rows = (row for row in itertools.chain([first], rows) if row[1] != header)
    pieces: list[list[pa.Array]] = [[] for _ in header]
    while batch := list(itertools.islice(rows, CELLS_AT_ONCE // len(header) + 1)):
        for line, cells in batch:
            if any(cells[len(header) :]):
                remedy = f" Put quotes around cells that contain {dialect.separator!r}."
                raise UserError(
                    f"{path}, line {line}: {len(cells)} cells under {len(header)} headings.{remedy}"
                )
        by_column = itertools.zip_longest(header, *(cells for _, cells in batch), fillvalue="")
        for piece, column in zip(pieces, by_column, strict=False):
            piece.append(pa.array(column[1:], pa.string()))
    columns = [pa.chunked_array(piece, pa.string()) for piece in pieces]
    used = [place for place, name in enumerate(header) if name or pc.max(columns[place]).as_py()]
    # A header that starts with an empty cell is pandas', whose first column only numbers the rows.
    names = [header[place] or ("" if place == used[0] and any(header) else str(place + 1)) for place in used]
    return Table(str(path), names, [columns[place] for place in used])


def _rows(path: Path, dialect: Dialect) -> Iterator[Row]:
    if dialect.separator:
        return text_rows(read_text(path), dialect.separator)
    with calamine.CalamineWorkbook.from_path(path) as book:
        values = book.get_sheet_by_name(dialect.sheet).to_python() if dialect.sheet else []
    rows = enumerate(([_text(value) for value in row] for row in values), 1)
    return (row for row in rows if any(row[1]))


def _choose_sheet(path: Path, sheet: str | None) -> str | None:
    """None if all are empty."""
    check_file(path, MAX_SPREADSHEET_BYTES)
    with calamine.CalamineWorkbook.from_path(path) as book:
        filled = [name for name in book.sheet_names if book.get_sheet_by_name(name).start]
    if sheet not in filled if sheet else len(filled) > 1:
        raise OptionError(f"{path} has the sheets {some_of(filled)}.", "Choose one with {}.", "sheet")
    return sheet or next(iter(filled), None)


def _read_json_lines(path: Path) -> Table:
    records = []
    for line, text in enumerate(read_text(path).split("\n"), 1):
        try:
            records += [flat_record({**json.loads(text)})] if text.strip() else []
        except (ValueError, TypeError, RecursionError):
            raise UserError(
                f"{path}, line {line}: expected one JSON object on each line, not nested deeply."
            ) from None
    return from_records(str(path), records)


def _read_export(path: Path) -> Table:
    text = read_text(path)
    try:
        return from_records(str(path), EXPORTS[path.suffix.lower()](text))
    except (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as labels. {type(error).__name__}: {error}") from None


def from_records(name: str, records: list[Record]) -> Table:
    headings = dict.fromkeys(heading for record in records for heading in record)
    return from_arrow(
        name, pa.table({heading: [_text(each.get(heading)) for each in records] for heading in headings})
    )


def _text(value: object) -> str:
    if value is None or value != value:  # NaN is the only value that differs from itself.
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
