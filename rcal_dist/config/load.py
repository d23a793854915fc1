"""From a YAML file or a preset, and key=value overrides, to a checked `Config`."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from rcal_dist.config.presets import adjusted, preset_files
from rcal_dist.config.recipes import PARTS
from rcal_dist.config.run_config import Config
from rcal_dist.config.schema import Section
from rcal_dist.errors import UserError, suggestion
from rcal_dist.redaction import redact
from rcal_dist.storage import migrate
from rcal_dist.storage.layout import CONFIG_FILE, DECISIONS_FILE, flatten, past_settings

UNSET = ("", "~", "null")

ConfigSource = Config | Mapping[str, Any] | str | Path | None


def load_config(source: ConfigSource = None, overrides: Sequence[str] | Mapping[str, Any] = ()) -> Config:
    """Read a file, a preset, a run's folder or a mapping. Overrides may be `key=value`."""
    changes = flatten(overrides) if isinstance(overrides, Mapping) else dict(map(_override, overrides))
    settings, given = _read(source, changes)
    try:
        config = Config.model_validate(_nest(settings | changes))
    except ValidationError as error:
        raise UserError(" ".join(_explain(problem) for problem in error.errors())) from None
    config._given = frozenset(key for key, value in (given | changes).items() if not _is_unset(value))
    if isinstance(source, Config):
        config._made_from = source.made_from
    elif "out" in settings and "out" not in given and (run := Path(settings["out"]).absolute()) != config.out:
        config._made_from = (run,) if past_settings(run) else ()
    _refuse_what_cannot_be_obeyed(config)
    return config


def _refuse_what_cannot_be_obeyed(config: Config) -> None:
    for part in PARTS:
        if config.is_given(f"parts.{part}") and config.asks_for(part) and (need := config.lacks_for(part)):
            raise UserError(f"parts.{part}=true needs {need}. Change that, or leave the part unset.")
    for key, value in config.select("text", without=["text.model"]).items():
        if value and config.is_given(key) and not config.reads_names:
            need = "an audit, which recipe=erm lacks" if config.text.enabled else "text.enabled=true"
            raise UserError(f"{key} needs {need}. Change that, or leave it unset.")
    if config.is_given("finetune.deepspeed_config") and config.finetune.head_only:
        raise UserError(
            "finetune.deepspeed_config: a frozen backbone's head trains without DeepSpeed. Unset it."
        )


def _override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"Expected key=value, not {text!r}. A config file or preset comes first.")
    return key, _parse(value, key) if value.startswith("[") and value.endswith("]") else value


def stored_settings(config: Config) -> dict[str, Any]:
    """Nested, and fit for a file: without the passwords of its URLs."""

    def safe(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: safe(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(safe, value))
        return redact(value) if isinstance(value, str) and "://" in value else value

    return safe(config.model_dump(mode="json"))


def defaults() -> dict[str, Any]:
    return flatten(stored_settings(load_config({"data.train": "."})))


def fields(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting's dotted key and definition."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to convert, so that `1e-3` is a number and `007` a folder."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]!r} appears twice")
        return super().construct_mapping(node, deep)


def _parse(text: str | bytes, origin: object) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None


def _read(source: ConfigSource, changes: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The source's settings under dotted keys, and those of them that the user gave."""
    if isinstance(source, Config):
        settings = flatten(source.model_dump())
        return settings, {key: value for key, value in settings.items() if source.is_given(key)}
    if not isinstance(source, str | Path):
        return flatten(source or {}), flatten(source or {})
    path, presets = Path(source), preset_files()
    if path.is_file():
        settings = read_settings(path)
        if path.name == CONFIG_FILE and _was_run_with(path.parent, settings):
            return _read_run(path.parent), {}
        return settings, settings
    if str(source) in presets:
        return adjusted(read_settings(presets[str(source)]), changes), {}
    if (path / CONFIG_FILE).is_file():
        return _read_run(path), {}
    raise UserError(f"{source} is not a file, a run's folder or a preset ({', '.join(presets)}).")


def read_settings(path: Path) -> dict[str, Any]:
    """A YAML file's, under dotted keys."""
    tree = _parse(path.read_bytes(), path) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold settings as `key: value` lines.")
    return flatten(tree)


def _read_run(folder: Path) -> dict[str, Any]:
    """A run that was copied or moved still names its first place."""
    settings = read_settings(folder / CONFIG_FILE)
    if "out" in settings and settings.get("data.decisions") == str(Path(settings["out"], DECISIONS_FILE)):
        del settings["data.decisions"]  # Its own.
    return migrate.run_settings(folder, settings) | {"out": folder}


def _was_run_with(folder: Path, settings: Mapping[str, Any]) -> bool:
    return settings.get("out") in [job["out"] for job in past_settings(folder)]


def _is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in UNSET)


def _nest(settings: Mapping[str, Any]) -> dict[str, Any]:
    known = dict(fields())
    tree: dict[str, Any] = {"data": {}}
    for key, value in settings.items():
        unset = _is_unset(value)
        if key not in known and not (unset and key in Config.model_fields):
            raise UserError(f"Unknown setting {key}.{suggestion(key, known)}")
        if not unset:
            section, _, name = key.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[name] = value
    return tree


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{key} is required: add {key}=..."
    return f"{key}={problem['input']}: {problem['msg']}."
