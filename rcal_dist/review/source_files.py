"""Where the user's files are now. They may have been renamed, moved or replaced since the run read them."""

import contextlib
import os
from pathlib import Path

import numpy as np

from rcal_dist.data.dataset import Dataset, content_hash
from rcal_dist.data.decisions.verdicts import Ids, Verdicts
from rcal_dist.data.decode import BadImage, decode, read_image_file
from rcal_dist.data.loading.reader import open_reader
from rcal_dist.ingest.shard_writer import stored_bytes
from rcal_dist.ingest.walk import walk
from rcal_dist.review.review_data import ReviewData


def source_paths(dataset: Dataset) -> list[Path]:
    """The folders and files that it was packed from, as far as they are still there."""
    named = (Path(each["source"]) for each in dataset.manifest.get("sources", []) if "source" in each)
    return [path for path in named if path.exists()]


def source_folders(dataset: Dataset) -> list[Path]:
    """Those that its keys may be relative to."""
    sources = [
        each.get("root") or each["source"] for each in dataset.manifest.get("sources", []) if "source" in each
    ]
    return [path if path.is_dir() else path.parent for path in map(Path, sources) if path.exists()]


def find_files(review: ReviewData, verdicts: Verdicts, ids: Ids) -> dict[int, str]:
    """A file with each image's content, or else its key. Left out if the key names another picture."""
    folders, reader = source_folders(review.dataset), open_reader(review.dataset, review.settings)

    def holds(path: Path, image: int) -> bool:
        with contextlib.suppress(BadImage):
            if content_hash(data := read_image_file(path)) == verdicts.hashes[image]:
                return True
            stored = reader.read(image)  # Packing may have shrunk it.
            return stored == stored_bytes(data, min(decode(stored).size))
        return False

    named = {image: _named(folders, verdicts.keys[image].as_py()) for image in ids.tolist()}
    there = {image: path for image, path in named.items() if path and holds(path, image)}
    if lost := [image for image in named if image not in there]:
        there |= _renamed(folders, verdicts, np.array(lost))
    return {
        image: str(there.get(image) or verdicts.keys[image].as_py())
        for image, path in named.items()
        if image in there or not path
    }


def _named(folders: list[Path], key: str) -> Path | None:
    return next((folder / key for folder in folders if os.path.isfile(folder / key)), None)  # noqa: PTH113


def _renamed(folders: list[Path], verdicts: Verdicts, ids: Ids) -> dict[int, Path]:
    """By content, among the files of the same size. An image with copies could be taken for one of them."""
    alone = ids[np.bincount(verdicts.ids_of(verdicts.hashes[ids])[1]) == 1]
    wanted = dict(zip(verdicts.hashes[alone].tolist(), alone.tolist(), strict=True))
    sizes, found = set(verdicts.source.column("size")[alone].tolist()), {}
    for path in (folder / key for folder in folders if wanted for key in walk(folder).images):
        with contextlib.suppress(OSError, BadImage):
            if (
                path.stat().st_size in sizes
                and (image := wanted.get(content_hash(read_image_file(path)))) is not None
            ):
                found[image] = path
    return found
