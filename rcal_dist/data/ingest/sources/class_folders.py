"""A folder of class folders."""

from pathlib import Path

from rcal_dist.console import warn
from rcal_dist.data.ingest.listing import ImageFile, Listing, Sample, find_images
from rcal_dist.errors import UserError

GENERIC = True
recognises = Path.is_dir


def list_images(root: Path) -> Listing:
    samples = []
    for path in find_images(root):
        key = path.relative_to(root).as_posix()
        label = key.partition("/")[0] if "/" in key else ""
        samples.append(Sample(key, ImageFile(str(path)), label.encode(errors="replace").decode()))
    labels = {sample.label for sample in samples} - {""}
    if not labels:
        raise UserError(
            f"{root} has no class folders with images in them. "
            "For a table, give its file; for tar shards, use `rcal index`."
        )
    if "train" in labels and labels & {"test", "val", "validation"}:
        warn(f"The splits in {root} are being taken for classes. Did you mean {root / 'train'}?")
    return Listing(samples)
