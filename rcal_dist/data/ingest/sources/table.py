"""A table of paths and labels."""

from pathlib import Path

from rcal_dist.data.ingest.listing import ImageFile, Listing, Sample
from rcal_dist.data.tables import read_columns, read_flags

GENERIC = True


def recognises(path: Path) -> bool:
    return not path.is_dir()


def list_images(path: Path, label_column: str = "label", truth_column: str | None = None) -> Listing:
    columns = read_columns(path, ["path", label_column, *filter(None, [truth_column])], ["verified"])
    keys = [key.replace("\\", "/") for key in columns["path"]]
    truths = columns[truth_column] if truth_column else [""] * len(keys)
    verified = read_flags(path, "verified", columns.get("verified", [""] * len(keys)))
    images = [ImageFile(str(path.parent / key)) for key in keys]
    return Listing(list(map(Sample, keys, images, columns[label_column], truths, verified)))
