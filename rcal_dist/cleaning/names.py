"""Names for files and folders, which are the user's own wherever a file system allows it."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from urllib.parse import quote

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rcal_dist.data.classes import any_case
from rcal_dist.data.dataset import content_hash
from rcal_dist.data.decode import is_image_name
from rcal_dist.data.remote import without_query
from rcal_dist.storage.layout import CHANGES_FILE

MOST_BYTES = 220  # File systems take 255, and a hash may be added.


def folder_names(classes: Sequence[str]) -> list[str]:
    """Distinct even where letter case does not count."""
    names = list(map(_safe, classes))
    repeats = Counter(map(any_case, [*names, CHANGES_FILE]))
    return [f"{name} ({n})" if repeats[any_case(name)] > 1 else name for n, name in enumerate(names)]


def stem_and_suffix(key: str) -> tuple[str, str]:
    """The suffix is empty unless it is an image's."""
    name = posixpath.basename(without_query(key)) or "image"
    stem, suffix = posixpath.splitext(name) if is_image_name(name) else (name, "")
    return _safe(stem or name), suffix if stem else ""


def clashes(keys: pa.ChunkedArray, ids: NDArray[np.intp], folders: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Which of these images have the name of an earlier one in their folder."""
    stems, names = np.zeros((2, len(ids)), np.uint64)
    for place, (image, folder) in enumerate(zip(ids, folders, strict=True)):
        stem, suffix = stem_and_suffix(keys[image].as_py())
        stems[place], names[place] = (
            content_hash(any_case(f"{folder}/{text}").encode()) for text in (stem, stem + suffix)
        )
    later = np.ones(len(ids), bool)
    later[np.unique(names, return_index=True)[1]] = False
    bare = stems == names  # It will get the suffix of its content, which may be any.
    return later | (bare & np.isin(stems, stems[~bare]))


def _safe(name: str) -> str:
    escaped = re.sub(r"^\.|[/\\\x00-\x1f]", lambda found: quote(found[0], safe="").replace(".", "%2E"), name)
    return escaped.encode()[:MOST_BYTES].decode(errors="ignore")
