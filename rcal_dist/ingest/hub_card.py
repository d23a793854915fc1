"""What a Hugging Face dataset's README declares: the files of each split, and the names of the classes."""

import glob
from typing import Any, NamedTuple

import yaml

from rcal_dist.data import remote
from rcal_dist.data.classes import tell_apart
from rcal_dist.data.dataset import is_remote
from rcal_dist.errors import UserError, some_of
from rcal_dist.ingest.hub_files import SUFFIXES, file_name
from rcal_dist.ingest.shard_list import read_sidecar


class Card(NamedTuple):
    files: dict[str, list[str]]  # By split. Empty if the files' names are to tell.
    classes: dict[str, list[str]]  # By column.


def read_card(source: str) -> Card:
    is_folder = not (
        file_name(source).lower().endswith(SUFFIXES) or (is_remote(source) and glob.has_magic(source))
    )
    if not (text := is_folder and read_sidecar(f"{source}/README.md")):
        return Card({}, {})
    from huggingface_hub import DatasetCard  # Slow to import.

    try:
        about = DatasetCard(text, ignore_metadata_errors=True).data.to_dict()
        config = _default(source, about.get("configs") or [{}])
        name = config.get("config_name", "default")
        infos = [
            each for each in _listed(about.get("dataset_info", [])) if each.get("config_name", name) == name
        ]
        return Card(_files(source, config), _classes(infos[0].get("features", []) if infos else []))
    except UserError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"The header of {source}/README.md cannot be read: {error}") from None


def _default(source: str, configs: list[dict[str, Any]]) -> dict[str, Any]:
    marked = [each for each in configs if each.get("default") or each.get("config_name") == "default"]
    if len(marked or configs) > 1:
        names = some_of(sorted(each["config_name"] for each in configs))
        raise UserError(f"{source} has several configurations: {names}. Give the folder of one.")
    return (marked or configs)[0]


def _files(source: str, config: dict[str, Any]) -> dict[str, list[str]]:
    declared = config.get("data_files") or []
    if not isinstance(declared, dict):
        entries = _listed(declared)
        by_split = all(isinstance(each, dict) for each in entries)
        declared = {each["split"]: each["path"] for each in entries} if by_split else {"train": entries}
    folder = "/".join(
        filter(None, [source if is_remote(source) else glob.escape(source), config.get("data_dir")])
    )

    def matching(pattern: str) -> list[str]:
        if ".." in pattern.split("/"):
            raise ValueError(f"{pattern} leads out of the dataset")
        found = remote.request(source, lambda system: system.glob(f"{folder}/{pattern}"))
        found = map(remote.filesystem(source).unstrip_protocol, found) if is_remote(source) else found
        return sorted(url for url in found if url.endswith(SUFFIXES))

    files = {
        str(split): [url for each in _listed(paths) for url in matching(each)]
        for split, paths in declared.items()
    }
    return {split: urls for split, urls in files.items() if urls}


def _classes(features: list[dict[str, Any]]) -> dict[str, list[str]]:
    found = {}
    for feature in features:
        if isinstance(kind := feature.get("dtype"), dict) and "class_label" in kind:
            names = kind["class_label"]["names"]
            names = [names[number] for number in sorted(names, key=int)] if isinstance(names, dict) else names
            found[feature["name"]] = tell_apart([str(name).strip() for name in names])
    return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
