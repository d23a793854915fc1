"""From text to rows of cells, and which of the first rows holds the headings."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from rcal_dist.data.decode import SUFFIXES, is_image_name
from rcal_dist.errors import UserError

MAX_BYTES = 2 * 2**30
SEPARATORS = ",;\t| "
EARLY_ROWS = 20
LISTED_IMAGE = re.compile(rf"(.*?\.(?:{'|'.join(SUFFIXES)}))(\s.*|)", re.IGNORECASE)

Row = tuple[int, list[str]]  # A line's number, and its trimmed cells.


def check_file(path: Path, limit: float = MAX_BYTES) -> None:
    if not path.is_file():
        raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > limit:
        raise UserError(f"{path} is larger than the limit of {limit / 2**30:g} GiB. Save it as Parquet.")


def read_text(path: Path) -> str:
    check_file(path)
    return as_text(path.read_bytes(), path)


def as_text(content: bytes, source: Path | str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise UserError(f"{source} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_rows(path: Path, expected: Collection[str]) -> tuple[str, Iterator[Row]]:
    """The separator, and the rows that are not empty. `expected` holds likely headings, in lower case."""
    text = io.StringIO(read_text(path))

    def merit(separator: str) -> tuple[int, int, int]:
        early = [cells for _, cells in itertools.islice(_rows(text, separator), EARLY_ROWS)]
        width = len(early[header_place(early, expected) or 0]) if early else 0
        return (
            max((_count(cells, expected) for cells in early), default=0),
            sum(any(map(is_image_name, cells)) for cells in early),
            sum(len(cells) == width > 1 for cells in early),
        )

    separator = max(SEPARATORS, key=merit)
    return separator, _rows(text, separator, strict=True)


def header_place(early: list[list[str]], expected: Collection[str]) -> int | None:
    """Rows above the headings are titles. None if the first row already names an image."""
    data = next((place for place, cells in enumerate(early) if any(map(is_image_name, cells))), None)

    def merit(place: int) -> tuple[int, int, int]:
        return _count(early[place], expected), sum(map(bool, early[place])), place if data else -place

    return max(range(len(early) if data is None else data), key=merit, default=None)


def _count(cells: list[str], expected: Collection[str]) -> int:
    return len({cell.casefold() for cell in cells}.intersection(expected))


def _rows(text: io.StringIO, separator: str, strict: bool = False) -> Iterator[Row]:
    text.seek(0)
    reader = csv.reader(text, delimiter=separator, skipinitialspace=separator != " ", strict=strict)
    listed = enumerate(map(_split_list_line, text), 1)
    for line, row in listed if separator == " " else ((reader.line_num, row) for row in reader):
        if any(cells := [cell.strip() for cell in row]):
            yield line, cells


def _split_list_line(line: str) -> list[str]:
    """In a list file, spaces separate. An image's name may hold some too, and is not quoted."""
    found = LISTED_IMAGE.fullmatch(line.strip())
    if not found:
        return line.split()
    numbers_only = re.fullmatch(r"[\d\s-]*", found[2])
    return [found[1], *found[2].split(maxsplit=-1 if numbers_only else 0)]
