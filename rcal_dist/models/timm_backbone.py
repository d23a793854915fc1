"""Backbones from timm, by name, from the hub (`hf-hub:`) or from a folder (`local-dir:`)."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rcal_dist.errors import UserError, some_of, suggestion
from rcal_dist.models import small


def describe(name: str, image_size: int) -> dict[str, Any]:
    """Arguments of `timm.create_model` that rebuild the network without its hub or folder."""
    about, architecture, options = _published(name)
    size = {"img_size": image_size} if about.get("fixed_input_size") else {}
    return {"model_name": architecture, **options, "num_classes": 0, **size}


def build(description: dict[str, Any], source: str | None = None, pretrained: bool = False) -> nn.Module:
    """The `source` gives the normalisation, and the weights if `pretrained`."""
    named = {"model_name": source.removeprefix("timm/")} if source else {}
    if not pretrained:
        return _without_unread_tokens(timm.create_model(**description | named))
    with _SkipRandomInit():
        model = timm.create_model(**description | named, pretrained=True)
    if lacking := [name for name, weight in model.named_parameters() if weight.sum().isnan()]:
        raise UserError(f"The weights of {source} lack {some_of(lacking, 3)}, or have NaN there.")
    return _without_unread_tokens(model)


def _without_unread_tokens(model: Any) -> nn.Module:
    """A ViT that reads only its class token can skip the others in most of its last block.

    The residual sums broadcast the result, so the shapes stay as they are.
    """
    if type(model) is VisionTransformer and model.global_pool == "token":
        last = model.blocks[-1]
        if type(last) is Block:
            for layer in last.attn.proj, last.norm2:
                layer.register_forward_pre_hook(_class_token)
    return model


def _class_token(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :1]


def from_checkpoint(
    backbone: Any, description: dict[str, Any], weights: dict[str, Tensor]
) -> dict[str, Tensor]:
    """As timm loads them: under today's names, with position embeddings resized. Unfit ones stay as given."""
    heads = backbone.pretrained_cfg.get("classifier") or ()
    in_head = tuple(f"{head.partition('.')[0]}." for head in ([heads] if isinstance(heads, str) else heads))
    own = backbone.state_dict()
    headless = {
        name: weight for name, weight in weights.items() if name in own or not name.startswith(in_head)
    }
    # Told of a classifier to drop, timm would let any other weight be missing too.
    source = {"state_dict": headless, "classifier": None, "custom_load": False}
    try:
        return timm.create_model(**description, pretrained=True, pretrained_cfg_overlay=source).state_dict()
    except (RuntimeError, KeyError, ValueError, AssertionError):
        return weights


def to_checkpoint(backbone: nn.Module) -> dict[str, Tensor]:
    return backbone.state_dict()


def own_size(name: str) -> int | None:
    return _published(name)[0].get("input_size", [None])[-1]


def _published(name: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    """The model's `pretrained_cfg`, its architecture, and the arguments that it was saved with."""
    name = name.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        raise UserError(
            f"Unknown model.name {name}.{suggestion(name, [*small.BACKBONES, *timm.list_models()])}"
        )
    source, place = timm.models.parse_model_name(name)
    if not source:
        return getattr(timm.get_pretrained_cfg(name), "__dict__", {}), name, {}
    if source == "hf-hub":
        return timm.models.load_model_config_from_hf(place)
    config = json.loads(Path(place, "config.json").read_bytes())
    with torch.random.fork_rng([]), _SkipRandomInit():
        about = timm.create_model(name).pretrained_cfg
    return about, config["architecture"], config.get("model_args") or {}


class _SkipRandomInit(TorchFunctionMode):
    """Parameters get NaN in place of random numbers, which take longer to draw than weights to load."""

    DRAWS = Tensor.uniform_, Tensor.normal_, nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in self.DRAWS and isinstance(target := args[0] if args else kwargs["tensor"], nn.Parameter):
            return nn.init.constant_(target, torch.nan)
        return func(*args, **kwargs)
