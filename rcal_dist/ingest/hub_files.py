"""Which files of a Hugging Face dataset hold the wanted split, going by its README or their names.

The library `datasets` would join configurations that no README declares, and drop splits with unusual names.
"""

import glob
import itertools
import posixpath
import re
from dataclasses import replace
from pathlib import Path

from rcal_dist.data import remote
from rcal_dist.data.dataset import is_remote
from rcal_dist.data.tables import PARQUET
from rcal_dist.errors import UserError, some_of
from rcal_dist.ingest import splits
from rcal_dist.ingest.description import Description

SUFFIXES = (*PARQUET, ".arrow")


def list_files(source: str) -> list[str]:
    if file_name(source).lower().endswith(SUFFIXES) and not (
        glob.has_magic(file_name(source)) and is_remote(source)
    ):
        return [source]
    if is_remote(source):
        pattern = source if glob.has_magic(source) else f"{source}/**"
        found = remote.request(
            source, lambda system: list(map(system.unstrip_protocol, system.glob(pattern)))
        )
    else:  # No deeper than the Hub's layouts go, since this may be a folder of a million images.
        levels = (f"{'[!.]*/' * depth}*{suffix}" for depth in range(3) for suffix in SUFFIXES)
        found = [str(file) for pattern in levels for file in Path(source).glob(pattern)]
    return sorted(
        url for url in found if url.endswith(SUFFIXES) and not file_name(url).startswith(("cache-", "."))
    )


def choose_files(found: Description, split: str | None) -> tuple[Description, str | None]:
    """The Hub writes CONFIG/SPLIT-00000-of-00001.parquet, or CONFIG/SPLIT/0000.parquet.

    If all files are of one split, its name is returned unchecked, because a column may yet divide them.
    """
    urls = found.files
    above, places = posixpath.commonpath([posixpath.dirname(url) for url in urls]), []
    for url in urls:
        below = posixpath.relpath(posixpath.normpath(remote.without_query(url)), above or ".")
        *folders, name = below.split("/")
        numbered = re.match(r"(?!data-)(.+?)-\d+-of-\d+", name)
        own = numbered[1] if numbered else splits.kind_of(name)
        places.append(("/".join(folders), own) if own else ("/".join(folders[:-1]), "".join(folders[-1:])))
    configs, names = sorted({config for config, _ in places}), [name for _, name in places]
    if not (any(map(splits.kind_of, names)) or split in names):
        return found, None
    if len(configs) > 1:
        raise UserError(
            f"{found.source} has several configurations: {some_of(configs)}. Give the folder of one."
        )
    if len(set(names)) == 1:
        return found, names[0]
    found = splits.chosen(found, names, split, "file")
    return replace(found, files=tuple(itertools.compress(urls, splits.among(names, found.split)))), None


def choose_declared(
    found: Description, files: dict[str, list[str]], split: str | None
) -> tuple[Description, str | None]:
    """As `choose_files`, by each split's files as the README has them."""
    only = next(iter(files)) if len(files) == 1 else None
    if not only:
        found = splits.chosen(found, (name for name, urls in files.items() for _ in urls), split, "file")
    return replace(
        found, files=tuple(dict.fromkeys(url for name in found.split or files for url in files[name]))
    ), only


def file_name(url: str) -> str:
    return posixpath.basename(remote.without_query(url))
