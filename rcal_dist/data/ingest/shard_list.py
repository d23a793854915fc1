"""From a folder, a glob or braces to other people's shards, and what their writers left beside them."""

import glob
import json
import posixpath
from pathlib import Path
from typing import NamedTuple

from braceexpand import UnbalancedBracesError, braceexpand  # type: ignore[attr-defined]

from rcal_dist.data import remote
from rcal_dist.data.classes import parse_classes
from rcal_dist.data.dataset import is_remote
from rcal_dist.errors import UserError, some_of

MAX_SHARDS = 1_000_000
SUFFIXES = (".tar", ".tar.gz", ".tgz")


class ShardList(NamedTuple):
    urls: list[str]
    classes: list[str] | None  # From CLIP_benchmark's classnames.txt.
    label_field: str | None  # From timm's alt_label.


def list_shards(pattern: str, split: str | None) -> ShardList:
    pattern = pattern.removeprefix("file://")
    if not is_remote(pattern):
        pattern = str(Path(pattern).expanduser().absolute())
    urls: list[str] = []
    label_field = None
    try:
        for place in [pattern] if Path(pattern).exists() else braceexpand(pattern):
            if glob.has_magic(place) and not Path(place).exists():
                urls += _matching(place)
            elif place.endswith(SUFFIXES) or Path(place).is_file():
                urls.append(place)
            else:
                found, label_field = _in_folder(place.rstrip("/"), split)
                urls += found
            if len(urls) > MAX_SHARDS:
                raise UserError(f"{pattern} names more than the limit of {MAX_SHARDS:,} shards.")
    except UnbalancedBracesError:
        raise UserError(f"The braces in {pattern} do not match.") from None
    if not urls:
        raise UserError(f"No tar shards were found at {pattern}.")
    if missing := [url for url in urls if not is_remote(url) and not Path(url).is_file()]:
        raise UserError(f"These shards do not exist: {some_of(missing, 3)}.")
    folder = posixpath.dirname(urls[0])
    names = _sidecar(f"{folder}/classnames.txt") or _sidecar(f"{posixpath.dirname(folder)}/classnames.txt")
    return ShardList(list(dict.fromkeys(urls)), parse_classes(names) if names else None, label_field)


def _in_folder(folder: str, split: str | None) -> tuple[list[str], str | None]:
    if text := _sidecar(f"{folder}/_info.json"):
        try:
            splits = json.loads(text)["splits"]
            name = split or (next(iter(splits)) if len(splits) == 1 else "train")
            if name not in splits:
                raise UserError(f"{folder} has no split {name!r}. Give --split one of {some_of(splits)}.")
            files = splits[name]["filenames"]
            files = braceexpand(files) if isinstance(files, str) else files
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise UserError(f"{folder}/_info.json does not list splits and their files: {error}") from None
        return [f"{folder}/{file}" for file in files], splits[name].get("alt_label")
    escaped = folder if is_remote(folder) else glob.escape(folder)
    if split:
        return _matching(f"{escaped}/{split}/*"), None
    return _matching(f"{escaped}/*") or _matching(f"{escaped}/train/*"), None


def _matching(pattern: str) -> list[str]:
    found = remote.request(pattern, lambda system: system.glob(pattern))
    if is_remote(pattern):
        found = map(remote.filesystem(pattern).unstrip_protocol, found)
    return sorted(url for url in found if url.endswith(SUFFIXES) and "/._" not in url)


def _sidecar(url: str) -> str | None:
    if url.count("/") < 3 and is_remote(url):  # Above the host or bucket.
        return None
    data = remote.request(url, lambda system: system.cat_file(url) if system.exists(url) else None)
    return data and data.decode("utf-8-sig", errors="replace")
