"""Hugging Face datasets: Parquet or Arrow files that hold the images' bytes, on disk or at a URL."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rcal_dist.data import remote
from rcal_dist.data.classes import tell_apart
from rcal_dist.data.dataset import fingerprint, is_remote
from rcal_dist.data.decode import BadImage, check_size, read_image_file
from rcal_dist.data.tables import Table, from_arrow, plain_columns
from rcal_dist.errors import OptionError, UserError, some_of
from rcal_dist.ingest import splits
from rcal_dist.ingest.description import Description, Options, once
from rcal_dist.ingest.hub_card import read_card
from rcal_dist.ingest.hub_files import choose_declared, choose_files, file_name, list_files
from rcal_dist.ingest.label_columns import describe_columns, read_labels, read_rows, read_splits
from rcal_dist.ingest.listing import Bundled, Listing

IMAGES_AT_ONCE, ROWS_AT_ONCE = 32, 65_536


class File(NamedTuple):
    url: str
    column: str  # Of the images.
    fingerprint: str

    def images(self) -> Iterator[bytes | BadImage]:
        with _batches(self.url, [self.column], IMAGES_AT_ONCE) as (_, batches):
            for cell in (cell for batch in batches for cell in batch[self.column].to_pylist()):
                try:
                    yield self._bytes(cell if isinstance(cell, dict) else {"bytes": cell})
                except BadImage as error:
                    yield error

    def _bytes(self, image: dict[str, Any]) -> bytes:
        if image["bytes"] is not None:
            check_size(len(image["bytes"]))
            return image["bytes"]
        if image.get("path") and not is_remote(self.url):
            return read_image_file(Path(self.url).parent / image["path"])
        raise BadImage("the row holds no image")


def describe(path: Path | str, options: Options) -> Description | None:
    source = re.sub(r"^hf://(?!datasets/)", "hf://datasets/", str(path)).rstrip("/")
    urls = list_files(source)
    if not is_remote(source) and not (urls and _holds_images(urls[0])):
        return None
    if not urls:
        raise UserError(
            f"No Parquet files were found at {source}. Download other kinds of files, and give their folder."
        )
    found, card = Description(source, "hugging face", tuple(urls)), once(read_card, source)
    found, only_split = (
        choose_declared(found, card.files, options.split)
        if card.files
        else choose_files(found, options.split)
    )
    schema = once(_schema, found.files[0])
    columns = [name for name in _image_columns(schema) if name == (options.path_column or name)]
    if len(columns) != 1:
        problem = f"The columns of {source} that hold bytes are: {some_of(_image_columns(schema)) or 'none'}."
        raise OptionError(problem, "Choose that of the images with {}.", "path_column")
    table, _ = once(_read_files, source, found.files, columns[0])
    if len(typed := list(_declared_classes(source, schema))) == 1 and not table.has("label"):
        options = options._replace(label_column=options.label_column or typed[0])
    found = describe_columns(replace(found, path_column=columns[0]), table, options)
    if len(set(split_of := read_splits(table, found))) > 1:
        return splits.chosen(found, split_of, options.split, "row")
    found = replace(found, split_column=None, split_flags=())
    return splits.chosen(found, [only_split], options.split, "file") if only_split else found


def read(description: Description) -> Listing:
    table, images = once(_read_files, description.source, description.files, description.path_column)
    listing = read_rows(
        table, description, images, read_labels(table, description), read_splits(table, description)
    )
    classes = _declared_classes(description.source, once(_schema, description.files[0]))
    return listing._replace(classes=classes.get(description.label_column or ""))


def _holds_images(url: str) -> bool:
    try:
        return bool(_image_columns(once(_schema, url)))
    except UserError:  # Another layout may make sense of it.
        return False


def _read_files(source: str, urls: tuple[str, ...], column: str) -> tuple[Table, list[tuple[str, Bundled]]]:
    """The plain columns, with names in place of class numbers; and each row's key and image."""
    schema, parts, images = once(_schema, urls[0]), [], []
    for url in urls:
        file = File(url, column, fingerprint([file_name(url), [column], remote.version(url)]))
        part, names = _read_file(file, schema)
        parts.append(part)
        stem = Path(file_name(url)).stem
        images += [(name or f"{stem}/{row}", Bundled(file, row)) for row, name in enumerate(names)]
    table = from_arrow(source, pa.concat_tables(parts, promote_options="permissive"))
    for heading, classes in _declared_classes(source, schema).items():
        place, name_of = table.place(heading), {"-1": ""} | {str(n): name for n, name in enumerate(classes)}
        cells = [name_of.get(cell, cell) for cell in table.cells(place)]
        table.columns[place] = pa.chunked_array([cells], pa.string())
    return table, images


@contextlib.contextmanager
def _batches(url: str, columns: list[str], size: int) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """Only what the columns need is fetched, a megabyte at a time."""
    try:
        with remote.filesystem(url).open(url, cache_type="none") as file:
            if file_name(url).endswith(".arrow"):
                stream = pa.ipc.open_stream(file)
                yield stream.schema, iter(stream)
            else:
                parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                yield parquet.schema_arrow, parquet.iter_batches(size, columns=columns, use_threads=False)
    except pa.ArrowInvalid as error:
        raise UserError(f"{url} is damaged: {error}") from None


def _schema(url: str) -> pa.Schema:
    def read(_: object) -> pa.Schema:
        with _batches(url, [], 1) as (schema, _):
            return schema

    return remote.request(url, read)


def _read_file(file: File, first: pa.Schema) -> tuple[pa.Table, list[str | None]]:
    """The plain columns, and each image's name if it has one."""
    plain, kind = plain_columns(first), first.field(file.column).type
    named = pa.types.is_struct(kind) and kind.get_field_index("path") >= 0
    columns = [*plain, f"{file.column}.path"] if named else plain

    def read(_: object) -> tuple[pa.Table, list[str | None]]:
        with _batches(file.url, columns, ROWS_AT_ONCE) as (schema, batches):
            if not {*plain, file.column} <= set(schema.names) or _classes(schema) != _classes(first):
                raise UserError(f"{file.url} has other columns or classes than the files before it.")
            kept = [schema.empty_table().select(plain)]
            names: list[str | None] = []
            for batch in batches:
                kept.append(pa.table(batch.select(plain)))
                names += batch[file.column].field("path").to_pylist() if named else [None] * len(batch)
            return pa.concat_tables(kept), names

    return remote.request(file.url, read)


def _image_columns(schema: pa.Schema) -> list[str]:
    """Those of the Hub's type Image, or else any that hold bytes."""
    structs = [f.name for f in schema if pa.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0]
    return structs or [field.name for field in schema if field.type in (pa.binary(), pa.large_binary())]


def _declared_classes(source: str, schema: pa.Schema) -> dict[str, list[str]]:
    """The README overrules the files, as it does for the library `datasets`."""
    return _classes(schema) | {
        name: each for name, each in once(read_card, source).classes.items() if name in schema.names
    }


def _classes(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each ClassLabel column."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    return {
        column: tell_apart([str(name).strip() for name in feature["names"]])
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature
    }
