"""A folder of class folders, or a table of paths and labels."""

import os
from pathlib import Path

from rcal_dist.console import warn
from rcal_dist.data.decode import is_image_name
from rcal_dist.data.ingest.sources.listing import Listing, Sample
from rcal_dist.data.tables import read_columns
from rcal_dist.errors import UserError


def find_images(folder: Path) -> list[Path]:
    """Image files at any depth, sorted, outside hidden folders."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in files if is_image_name(name)]
    return sorted(found)


def list_class_folders(root: Path) -> Listing:
    samples = []
    for path in find_images(root):
        key = path.relative_to(root).as_posix()
        label = key.partition("/")[0] if "/" in key else ""
        samples.append(Sample(key, str(path), label.encode(errors="replace").decode()))
    labels = {sample.label for sample in samples} - {""}
    if not labels:
        raise UserError(
            f"{root} has no class folders with images in them. "
            "For a table, give its file; for tar shards, use `rcal index`."
        )
    if "train" in labels and labels & {"test", "val", "validation"}:
        warn(f"The splits in {root} are being taken for classes. Did you mean {root / 'train'}?")
    return Listing(samples)


def list_table(path: Path, label_column: str, truth_column: str | None) -> Listing:
    columns = read_columns(path, ["path", label_column, *filter(None, [truth_column])])
    keys = [key.replace("\\", "/") for key in columns["path"]]
    truths = columns[truth_column] if truth_column else [""] * len(keys)
    rows = zip(keys, columns[label_column], truths, strict=True)
    return Listing([Sample(key, str(path.parent / key), label, truth) for key, label, truth in rows])
