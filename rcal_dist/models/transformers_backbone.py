"""Backbones from `transformers`, by their name on the hub or their folder. No code from there is run."""

import inspect
import json
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from rcal_dist.errors import UserError


class Pooled(nn.Module):
    """Images → one feature each, pooled as the model's own classifier pools."""

    def __init__(self, model: Any, description: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.pretrained_cfg = model, description["normalisation"]
        takes = inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        self.has_class_token = any("cls_token" in name for name, _ in model.named_parameters())

    def forward(self, images: Tensor) -> Tensor:
        options: dict[str, Any] = dict(self.options)
        # ViT-MAE sorts the patches by `noise`, or else shuffles them.
        if self.model.config.model_type == "vit_mae":
            patches = (images.shape[-1] // self.model.config.patch_size) ** 2
            options["noise"] = torch.arange(patches, device=images.device).expand(images.shape[0], -1)
        output = self.model(pixel_values=images, **options)
        if (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(1)
        states = output.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        return states[:, 0] if self.has_class_token else states.mean(1)


def describe(name: str, image_size: int) -> dict[str, Any]:
    """What rebuilds the network without its hub or folder."""
    config = quiet_transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)
    config = getattr(config, "vision_config", config)  # The image tower of CLIP and its kin.
    settings = json.loads(config.to_json_string(use_diff=False))
    for key in "id2label", "label2id", "_name_or_path":
        settings.pop(key, None)
    return {"config": settings, "normalisation": normalisation(name)}


def normalisation(name: str) -> dict[str, list[float]]:
    """The `mean` and `std` of each channel, as far as the model's processor gives them."""
    processor = _processor(name)
    if processor.get("do_normalize") is False:
        return {"mean": [0.0] * 3, "std": [1.0] * 3}
    return {key: value for key in ("mean", "std") if (value := processor.get(f"image_{key}"))}


def build(description: dict[str, Any], source: str | None = None, pretrained: bool = False) -> nn.Module:
    library = quiet_transformers()
    config = library.AutoConfig.for_model(**description["config"])
    if hasattr(config, "mask_ratio"):  # A masked autoencoder hides patches even in eval mode.
        config.mask_ratio = 0.0
    if pretrained:
        model = library.AutoModel.from_pretrained(
            source, config=config, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
        )
    else:
        model = library.AutoModel.from_config(config, dtype=torch.float32)
    if model.main_input_name != "pixel_values":
        raise UserError(f"{source} is not a vision model.")
    # ViT's dense pooler is BERT's: published weights lack it, so it would be random.
    if hasattr(getattr(model, "pooler", None), "dense"):
        model.pooler = None
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("mask_token" not in name)  # It gets no gradient, which DDP would wait for.
    return Pooled(model, description)


def from_checkpoint(
    backbone: Any, description: dict[str, Any], weights: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Under the names that the installed transformers gives its modules. Unfit ones are left out."""
    loaded, report = type(backbone.model).from_pretrained(
        None,
        config=backbone.model.config,
        state_dict={name.removeprefix("model."): weight for name, weight in weights.items()},
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    unfit = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return {f"model.{name}": weight for name, weight in loaded.state_dict().items() if name not in unfit}


def to_checkpoint(backbone: Any) -> dict[str, Tensor]:
    """As `save_pretrained` names them. Later versions read those names, and rename their modules freely."""
    # Copied, because under ZeRO the weights are views of one buffer, which transformers would take for ties.
    weights = {name: weight.to("cpu", copy=True) for name, weight in backbone.model.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        backbone.model.save_pretrained(folder, state_dict=weights)
        shards = [safetensors.torch.load(path.read_bytes()) for path in Path(folder).glob("*.safetensors")]
    return {f"model.{name}": weight for shard in shards for name, weight in shard.items()}


def own_size(name: str) -> int | None:
    processor = _processor(name)
    size = (processor.get("do_center_crop") and processor.get("crop_size")) or processor.get("size")
    return size.get("height") or size.get("shortest_edge") if isinstance(size, dict) else size


def _processor(name: str) -> dict[str, Any]:
    return quiet_transformers().ImageProcessingMixin.get_image_processor_dict(name)[0]


def quiet_transformers() -> Any:
    import transformers as library  # It takes seconds.

    library.logging.set_verbosity_error()  # It would list the classifier's weights as unused.
    library.logging.disable_progress_bar()
    return library
