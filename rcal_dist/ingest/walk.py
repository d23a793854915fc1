"""Sort every file under a folder into images and others."""

import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rcal_dist.data.dataset import PARTS, is_dataset
from rcal_dist.data.decode import is_image_name, suffix_by_content
from rcal_dist.ingest.listing import Bundled, ImageFile, LazyImage
from rcal_dist.storage.layout import CHANGES_FILE, CLEAN_PLAN_FILE

NOT_AN_IMAGE = "not an image"
LITTER = {".ds_store", "thumbs.db", "desktop.ini", "__macosx", ".rcal-files", CLEAN_PLAN_FILE}


@dataclass
class Tree:
    """By path within a folder or an archive."""

    images: dict[str, LazyImage | Bundled] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)  # With the reason.
    litter: int = 0  # What file managers leave behind is only counted.

    def add(self, key: str, image: LazyImage | Bundled, looks_like_image: Callable[[], object]) -> None:
        """A file that is named like an image counts as one, so that a broken one counts as a failure."""
        if self.passes_over(key):
            return
        if is_image_name(key) or looks_like_image():
            self.images[key] = image
        else:
            self.others[key] = NOT_AN_IMAGE

    def passes_over(self, key: str) -> bool:
        names = key.casefold().split("/")
        if LITTER.intersection(names) or names[-1].startswith("._"):
            self.litter += 1
        elif any(name.startswith(".") for name in names):
            self.others[key] = "hidden"
        else:
            return False
        return True


def walk(root: Path) -> Tree:
    """Each folder is entered once: by its own name if it has one here, and otherwise through a link."""
    tree, seen = Tree(), set(map(str, root.resolve().parents))
    pending = deque([""])
    while pending:
        prefix = pending.popleft()
        folder = root / prefix
        if (real := str(folder.resolve())) in seen:
            tree.others[prefix] = "a link to a folder that is read anyway, or that holds this one"
            continue
        seen.add(real)
        if prefix and (is_dataset(folder) or (folder / PARTS).is_dir()):
            tree.others[prefix] = "a dataset"
            continue
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            tree.others[prefix] = f"unreadable folder: {error.strerror}"
            continue
        for entry in entries:
            key = prefix + entry.name
            if entry.name == CHANGES_FILE and (folder / CLEAN_PLAN_FILE).exists():
                tree.litter += 1  # It names the images, but is no table of their labels.
            elif not (Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()):
                tree.add(key, ImageFile(entry.path), partial(_is_image, entry.path))
            elif not tree.passes_over(key):
                (pending.append if entry.is_symlink() else pending.appendleft)(f"{key}/")
    return tree


def _is_image(path: str) -> bool:
    return Path(path).is_file() and bool(suffix_by_content(Path(path)))  # Opening a pipe would wait for ever.
