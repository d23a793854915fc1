"""Tables as people save them (CSV, TSV, Parquet), with every cell kept as text."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rcal_dist import atomic
from rcal_dist.errors import UserError, some_of

MAX_BYTES = 2 * 2**30
SEPARATORS = ",;\t|"
ROWS_SEARCHED_FOR_HEADER = 20
YES, NO = {"true", "t", "yes", "y", "x", "1", "1.0"}, {"false", "f", "no", "n", "", "nan", "0", "0.0"}
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_text(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB. Save it as Parquet.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_columns(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, list[str]]:
    """The named columns, found in any letter case. Cells are trimmed, and empty rows are passed over."""
    try:
        if path.suffix.lower() in (".parquet", ".pq") and path.is_file():
            return _read_parquet(path, required, optional)
        return _read_separated(path, required, optional)
    except (csv.Error, pa.ArrowException) as error:
        raise UserError(f"{path} cannot be read as a table: {error}") from None


def read_flags(path: Path, column: str, cells: Sequence[str]) -> list[bool]:
    if unclear := {cell for cell in set(cells) if cell.casefold() not in YES | NO}:
        raise UserError(
            f"{path}: the column {column!r} takes true or false, not {some_of(sorted(unclear), 3)}."
        )
    return [cell.casefold() in YES for cell in cells]


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, which `as_typed` removes."""
    with atomic.replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for row in itertools.chain([header], rows):
            writer.writerow([f"'{cell}" if _looks_like_formula(cell) else cell for cell in row])


def as_typed(cell: str) -> str:
    """Undo the guard of `write_csv`."""
    return cell[1:] if cell.startswith("'") and _looks_like_formula(cell) else cell


def _looks_like_formula(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip("'").startswith(FORMULA_STARTS)


def _read_parquet(path: Path, required: Sequence[str], optional: Sequence[str]) -> dict[str, list[str]]:
    header = pq.read_schema(path).names
    places = _locate(path, header, required, optional)
    table = pq.read_table(path, columns=list({header[place] for place in places.values()}))
    return {
        name: [(cell or "").strip() for cell in table[header[place]].cast(pa.string()).to_pylist()]
        for name, place in places.items()
    }


def _read_separated(path: Path, required: Sequence[str], optional: Sequence[str]) -> dict[str, list[str]]:
    text = io.StringIO(read_text(path))
    separator, header_line, header = _find_header(text, required)
    places = _locate(path, header, required, optional)
    columns: dict[str, list[str]] = {name: [] for name in places}
    for line, row in _rows(text, separator, strict=True):
        if line <= header_line or row == header:
            continue
        if any(row[len(header) :]):
            raise UserError(
                f"{path}, line {line}: {len(row)} cells under {len(header)} headings. "
                f"Put quotes around cells that contain {separator!r}."
            )
        for name, place in places.items():
            columns[name].append(row[place] if place < len(row) else "")
    return columns


def _rows(text: io.StringIO, separator: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    text.seek(0)
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _find_header(text: io.StringIO, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """The separator and early row that name the most required columns. Rows above it are titles."""
    wanted = {name.casefold() for name in required}
    candidates = [
        (separator, line, row)
        for separator in SEPARATORS
        for line, row in itertools.islice(_rows(text, separator), ROWS_SEARCHED_FOR_HEADER)
    ]
    return max(
        candidates,
        key=lambda found: (len(wanted & {cell.casefold() for cell in found[2]}), len(found[2])),
        default=(",", 0, []),
    )


def _locate(
    path: Path, header: list[str], required: Sequence[str], optional: Sequence[str]
) -> dict[str, int]:
    places = {}
    for name in [*required, *optional]:
        matches = [place for place, cell in enumerate(header) if cell.strip().casefold() == name.casefold()]
        if len(matches) > 1:
            raise UserError(f"{path} has {len(matches)} columns called {name!r}. Rename all but one.")
        if matches:
            places[name] = matches[0]
        elif name in required:
            raise UserError(f"{path} has no column {name!r}. Its columns are: {some_of(header) or 'none'}.")
    return places
