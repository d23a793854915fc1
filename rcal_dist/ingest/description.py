"""What a source is. `describe` settles every doubt about it, so that `read` has none."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rcal_dist.redaction import redact

T = TypeVar("T")


class Options(NamedTuple):
    """What the user said about the sources. Each has a field of its name in the description."""

    split: str | None = None
    class_depth: int | None = None
    path_column: str | None = None
    label_column: str | None = None
    truth_column: str | None = None
    group_column: str | None = None
    root: Path | None = None
    sheet: str | None = None
    subset: int | None = None


@dataclass(frozen=True)
class Description:
    """A plain value, which is printed and stored in the manifest. A layout sets only the fields it needs."""

    source: str
    layout: str  # The name of its file in sources/, with spaces.
    files: tuple[str, ...] = ()  # Those that hold the images, where a source has several.
    tables: tuple["Description", ...] = ()  # Those that label a folder.

    separator: str | None = None
    sheet: str | None = None
    header_line: int | None = None
    root: str | None = None  # The folder that names are relative to.
    path_column: str | None = None
    search_by_name: bool = False  # The cells are not paths from the root, but how such paths end.
    prefer_split: str | None = None  # Whose folder to take an image from, when several have its name.

    label_column: str | None = None
    one_hot_columns: tuple[str, ...] = ()
    labels_from_folders: bool = False  # For a table without labels.
    class_depth: int | None = None
    truth_column: str | None = None
    verified_column: str | None = None
    group_column: str | None = None
    subset: int | None = None

    split_column: str | None = None
    split_flags: tuple[str, ...] = ()  # Columns such as is_valid.
    split_depth: int | None = None  # How many folders down the splits are.
    split: tuple[str, ...] = ()  # Those that are read, as the source spells them.

    # Only for the user.
    left_out: str | None = None
    ignored: str | None = None
    warning: str | None = None

    def as_json(self) -> dict[str, Any]:
        """The fields that are set, without passwords."""
        values = {field: getattr(self, field.name) for field in fields(self)}
        return {field.name: _as_json(value) for field, value in values.items() if value != field.default}

    def uses(self, option: str) -> bool:
        return any(getattr(each, option) is not None for each in (self, *self.tables))


def once(load: Callable[..., T], *arguments: Hashable) -> T:
    """`load(*arguments)`, kept until `forget`, so that describing and reading walk a folder only once."""
    return _loaded(load, *arguments)


@functools.cache
def _loaded(load: Callable[..., Any], *arguments: Hashable) -> Any:
    return load(*arguments)


forget = _loaded.cache_clear


def _as_json(value: object) -> object:
    if isinstance(value, Description):
        return value.as_json()
    if isinstance(value, tuple):
        return list(map(_as_json, value))
    return redact(value) if isinstance(value, str) else value
