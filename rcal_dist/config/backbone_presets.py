"""A preset's image size belongs to its backbone, and a run keeps the backbone that its preset once named."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors

from rcal_dist.layout import past_settings

QUICKSTART_0_1 = {"model.name": "resnet18.a1_in1k", "data.image_size": 160}


def adjusted(name: str, preset: Mapping[str, Any], overrides: Mapping[str, Any], out: Path) -> dict[str, Any]:
    """The settings of a preset that starts from published weights, before the overrides."""
    backbone, jobs = preset["model.name"], past_settings(out)
    # A job's settings have `finetune.adapter_rank` since `quickstart` has had today's backbone.
    if name == "quickstart" and jobs and "finetune.adapter_rank" not in jobs[0]:
        if overrides.get("model.name", jobs[-1]["model.name"]) == jobs[-1]["model.name"] != backbone:
            return {**preset, **QUICKSTART_0_1, "model.name": jobs[-1]["model.name"]}
        if overrides.get("model.name") == jobs[-1]["model.name"]:
            return {**preset, "data.image_size": jobs[-1]["data.image_size"]}
    if name == "quickstart" and "model.name" not in overrides and _is_resnet(overrides.get("model.weights")):
        return {**preset, **QUICKSTART_0_1}
    return {**preset, **({"data.image_size": 0} if overrides.get("model.name", backbone) != backbone else {})}


def _is_resnet(weights: str | None) -> bool:
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        if weights:
            with safetensors.safe_open(Path(weights).expanduser(), "numpy") as file:
                return any("layer4." in key for key in file.keys())  # noqa: SIM118
    return False
