"""From a folder, a glob or braces to other people's shards, and what their writers left beside them."""

import codecs
import glob
import itertools
import json
import posixpath
from pathlib import Path
from typing import NamedTuple

from braceexpand import UnbalancedBracesError, braceexpand  # type: ignore[attr-defined]

from rcal_dist.console import warn
from rcal_dist.data import remote
from rcal_dist.data.classes import parse_classes
from rcal_dist.data.dataset import is_remote
from rcal_dist.data.remote import without_query
from rcal_dist.data.text_rows import as_text
from rcal_dist.errors import OptionError, UserError, some_of
from rcal_dist.ingest import splits
from rcal_dist.ingest.description import Description

MAX_SHARDS = 1_000_000
SUFFIXES = (".tar", ".tar.gz", ".tgz")


class ShardList(NamedTuple):
    urls: list[str]
    split: tuple[str, ...] = ()
    label_field: str | None = None  # From timm's alt_label.
    classes: list[str] | None = None  # From CLIP_benchmark's classnames.txt.
    left_out: str | None = None  # The other splits, in words.


def list_shards(pattern: str, split: str | None) -> ShardList:
    pattern = pattern.removeprefix("file://")
    if not is_remote(pattern):
        pattern = str(Path(pattern).expanduser().absolute())
    urls: list[str] = []
    found = ShardList([])
    try:
        for place in [pattern] if _exists(pattern) else braceexpand(pattern):
            if glob.has_magic(without_query(place)) and not _exists(place):
                urls += _matching(place)
            elif (
                without_query(place).endswith(SUFFIXES)
                or "?" in place
                or (_exists(place) and Path(place).is_file())
            ):
                urls.append(place)
            else:
                found = _in_folder(place.rstrip("/"), split)
                urls += found.urls
            if len(urls) > MAX_SHARDS:
                raise UserError(f"{pattern} names more than the limit of {MAX_SHARDS:,} shards.")
    except UnbalancedBracesError:
        raise UserError(f"The braces in {pattern} do not match.") from None
    if not urls:
        raise UserError(f"No tar shards were found at {pattern}. For other sources, use `rcal pack`.")
    if missing := [url for url in urls if not is_remote(url) and not Path(url).is_file()]:
        raise UserError(f"These shards do not exist: {some_of(missing, 3)}.")
    found = found._replace(urls=list(dict.fromkeys(urls)))
    if not found.split:
        found = _by_name(pattern, found.urls, split)
    folder = posixpath.dirname(without_query(found.urls[0]))
    names = read_sidecar(f"{folder}/classnames.txt") or read_sidecar(
        f"{posixpath.dirname(folder)}/classnames.txt"
    )
    return found._replace(classes=parse_classes(names) if names else None)


def _exists(place: str) -> bool:
    return not is_remote(place) and Path(place).exists()


def _by_name(pattern: str, urls: list[str], split: str | None) -> ShardList:
    """Shards such as train-000.tar and val-000.tar, or those of several split folders."""
    paths = list(map(without_query, urls))
    above = len(posixpath.commonprefix(paths).rpartition("/")[0])
    kinds = [splits.kind_of_path(path[above:]) or "" for path in paths]
    if not any(kinds):
        splits.check_whole(posixpath.dirname(paths[0]), split)
        return ShardList(urls)
    found = splits.chosen(Description(pattern, "shards"), kinds, split, "shard")
    urls = list(itertools.compress(urls, splits.among(kinds, found.split)))
    return ShardList(urls, found.split, left_out=found.left_out)


def _in_folder(folder: str, split: str | None) -> ShardList:
    if text := read_sidecar(f"{folder}/_info.json"):
        try:
            listed = json.loads(text)["splits"]
            name = split or (next(iter(listed)) if len(listed) == 1 else "train")
            if name not in listed:
                problem = f"{folder} has no split {name!r}. It has {some_of(listed)}."
                raise OptionError(problem, "Choose with {}.", "split")
            files = listed[name]["filenames"]
            files = braceexpand(files) if isinstance(files, str) else files
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise UserError(f"{folder}/_info.json does not list splits and their files: {error}") from None
        return ShardList([f"{folder}/{file}" for file in files], (name,), listed[name].get("alt_label"))
    escaped = folder if is_remote(folder) else glob.escape(folder)
    if not split and (urls := _matching(f"{escaped}/*")):
        return ShardList(urls)
    if urls := _matching(f"{escaped}/{split or 'train'}/*"):
        return ShardList(urls, (split or "train",))
    return ShardList(_matching(f"{escaped}/*") or _matching(f"{escaped}/*/*"))


def _matching(pattern: str) -> list[str]:
    try:
        found = remote.request(pattern, lambda system: system.glob(pattern))
    except remote.NotThere as error:
        raise UserError(f"{error}. Braces need no right to list, as in {{000..099}}.tar.") from None
    if is_remote(pattern):
        found = map(remote.filesystem(pattern).unstrip_protocol, found)
    return sorted(url for url in found if url.endswith(SUFFIXES) and "/._" not in url)


def read_sidecar(url: str) -> str | None:
    if url.count("/") < 3 and is_remote(url):  # Above the host or bucket.
        return None
    try:
        content = remote.request(url, lambda system: system.cat_file(url))
    except remote.NotThere:
        return None
    if is_remote(url) and content.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<"):
        warn(f"The server answers {url} with a web page, so that file is taken to be missing.")
        return None
    return as_text(content, url)
