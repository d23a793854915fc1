"""Backbones from timm, by name, from the hub (`hf-hub:`) or from a folder (`local-dir:`)."""

from typing import Any

import timm
from timm.models import _hub
from torch import nn

from rcal_dist.errors import UserError, suggestion
from rcal_dist.models import small


def describe(name: str, image_size: int) -> dict[str, Any]:
    """Arguments of `timm.create_model` that rebuild the network without its hub or folder."""
    about, architecture, options = _published(name)
    size = {"img_size": image_size} if about.get("fixed_input_size") else {}
    return {"model_name": architecture, **options, "num_classes": 0, **size}


def build(description: dict[str, Any], source: str | None = None, pretrained: bool = False) -> nn.Module:
    """The `source` gives the normalisation, and the weights if `pretrained`."""
    named = {"model_name": source.removeprefix("timm/")} if source else {}
    return timm.create_model(**description | named, pretrained=pretrained)


def own_size(name: str) -> int | None:
    return _published(name)[0].get("input_size", [None])[-1]


def _published(name: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    name = name.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        raise UserError(
            f"Unknown model.name {name}.{suggestion(name, [*small.BACKBONES, *timm.list_models()])}"
        )
    source, place = timm.models.parse_model_name(name)
    if not source:
        return getattr(timm.get_pretrained_cfg(name), "__dict__", {}), name, {}
    return (_hub.load_model_config_from_hf if source == "hf-hub" else _hub.load_model_config_from_path)(place)
