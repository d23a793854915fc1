"""From text to rows of cells. pandas and pyarrow read past a stray quote in silence, so `csv` does it."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from rcal_dist.data.decode import SUFFIXES, is_image_name
from rcal_dist.errors import UserError

MAX_BYTES = 2 * 2**30
SEPARATORS = "\t;|,"  # The comma comes last, because cells hold it most often.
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


def text_rows(text: str, separator: str) -> Iterator[Row]:
    """The rows that are not empty. A space as the separator means a list file."""
    lines = io.StringIO(text)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=True)
    rows: Iterator[Row] = ((reader.line_num, row) for row in reader)
    if separator == " ":
        rows = enumerate(map(_split_list_line, lines), 1)
    elif separator == "\t" and _has_whole_rows(text):
        rows = enumerate((list(map(_unquoted, line.split("\t"))) for line in lines), 1)
    for line, row in rows:
        if any(cells := [cell.strip() for cell in row]):
            yield line, cells


def find_separator(text: str, expected: Collection[str]) -> str:
    """The separator that the header shares with the data. `expected` holds likely headings, in lower case."""
    filled = (line.strip(" \n") for line in io.StringIO(text) if line.strip(f" \n{SEPARATORS}"))
    lines = list(itertools.islice(filled, EARLY_ROWS)) or [""]
    rows = [[cell.strip(' "') for cell in re.split(f"[{SEPARATORS}]", line)] for line in lines]
    header, data = lines[find_header(rows, expected) or 0], lines[-1]
    if header.strip('"').casefold() in expected:  # A single column.
        return ","
    shared = [separator for separator in SEPARATORS if separator in header and separator in data]
    listed = LISTED_IMAGE.fullmatch(data) and not any(map(is_image_name, rows[-1]))
    if listed and (LISTED_IMAGE.fullmatch(header) or not shared):
        return " "
    return [*shared, *(each for line in (data, header) for each in SEPARATORS if each in line), " "][0]


def find_header(rows: list[list[str]], expected: Collection[str]) -> int | None:
    """Of the rows above the first image, the one with most expected headings, or else the fullest."""
    data = next((place for place, cells in enumerate(rows) if any(map(is_image_name, cells))), None)

    def rank(place: int) -> tuple[int, int, int]:
        known = {cell.casefold() for cell in rows[place]}.intersection(expected)
        return len(known), sum(map(bool, rows[place])), place if data else -place

    return max(range(len(rows) if data is None else data), key=rank, default=None)


def _has_whole_rows(text: str) -> bool:
    """Whether no quotation marks hide a tab or a line break. Most writers of tabs take them as plain text."""
    tabs = Counter((line.count("\t"), '"' in line) for line in io.StringIO(text) if line.strip())
    return (
        len({count for count, quotes in tabs if quotes} | {count for (count, _), _ in tabs.most_common(1)})
        == 1
    )


def _unquoted(cell: str) -> str:
    return found[1].replace('""', '"') if (found := re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())) else cell


def _split_list_line(line: str) -> list[str]:
    """In a list file, spaces separate. An image's name may hold some too, and is not quoted."""
    found = LISTED_IMAGE.fullmatch(line.strip())
    if not found:
        return line.split()
    numbers_only = re.fullmatch(r"[\d\s-]*", found[2])
    return [found[1], *found[2].split(maxsplit=-1 if numbers_only else 0)]
