"""The presets: YAML files that come with the package."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rcal_dist.config.run_config import Config

PRESETS = Path(__file__).parent.parent / "presets"


def preset_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}


def adjusted(preset: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A preset's image sizes belong to its backbone, and its parts to its recipe."""
    settings = {"recipe": Config.model_fields["recipe"].default, **preset}
    changed = {key for key, value in overrides.items() if value != settings.get(key)}
    if "model.name" in changed and "model.pretrained" in preset:
        settings["data.image_size"] = 0
    if changed & {"model.name", "data.image_size"}:
        settings["data.train_size"] = None
    if "recipe" in changed:
        settings |= {key: None for key in preset if key.startswith("parts.")}
    return settings
