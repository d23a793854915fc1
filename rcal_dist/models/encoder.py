"""The paper's f: images in, unit-length features out."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcal_dist.errors import UserError, some_of, suggestion
from rcal_dist.models import small
from rcal_dist.models.single_pixel import skip_padding_taps

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Arguments = dict[str, Any]  # Of `timm.create_model`.


class Encoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, image_size: int, pretrained: bool = False, timm: Arguments | None = None
    ) -> None:
        """`timm`, from an earlier encoder of this name, rebuilds it without its hub or folder."""
        super().__init__()
        self.name, self.image_size = name, image_size
        self.bf16 = False
        self.backbone, self.timm = _backbone(name, image_size, pretrained, timm or {})
        skip_padding_taps(self.backbone)
        trained_with = getattr(self.backbone, "pretrained_cfg", {})
        self.register_buffer("mean", torch.tensor(trained_with.get("mean", IMAGENET_MEAN)).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(trained_with.get("std", IMAGENET_STD)).view(3, 1, 1))
        try:
            with torch.no_grad():
                self.dim: int = self.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"{name} cannot take images of data.image_size={image_size}: {error}") from None

    def forward(self, images: Tensor) -> Tensor:
        """[B, 3, S, S] in [0, 1] → [B, dim] float32. Only the backbone's arithmetic is ever in bf16."""
        # Channels-last input selects those kernels throughout. DeepSpeed needs the weights left contiguous.
        images = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            features = self.backbone(images)
        return F.normalize(features.float(), dim=1)

    def load_backbone(self, path: Path) -> None:
        """Weights in timm's naming, or from a file that rcal wrote. A classifier among them is ignored."""
        try:
            weights = safetensors.torch.load_file(path)
        except safetensors.SafetensorError:
            raise UserError(f"{path} is not a safetensors file. Pickled weights are never opened.") from None
        weights = {key.removeprefix("encoder.").removeprefix("backbone."): w for key, w in weights.items()}
        unfit = [
            key
            for key, own in self.backbone.state_dict().items()
            if not key.endswith("num_batches_tracked")
            and (key not in weights or weights[key].shape != own.shape)
        ]
        if unfit:
            raise UserError(
                f"{path} does not fit {self.name}: missing or of another shape are {some_of(unfit, 3)}."
            )
        self.backbone.load_state_dict(weights, strict=False)


def _backbone(name: str, image_size: int, pretrained: bool, known: Arguments) -> tuple[nn.Module, Arguments]:
    if name in small.BACKBONES:
        if pretrained:
            raise UserError(f"There are no published weights for {name}. Set model.pretrained=false.")
        return small.BACKBONES[name](), {}

    import timm
    from timm.models import _hub

    name = name.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        raise UserError(
            f"Unknown model.name {name}.{suggestion(name, [*small.BACKBONES, *timm.list_models()])}"
        )
    try:
        if known:
            return timm.create_model(**known), known
        source, place = timm.models.parse_model_name(name)
        if source:
            read = _hub.load_model_config_from_hf if source == "hf-hub" else _hub.load_model_config_from_path
            about, architecture, options = read(place)
        else:
            about, architecture, options = getattr(timm.get_pretrained_cfg(name), "__dict__", {}), name, {}
        options |= {"num_classes": 0} | ({"img_size": image_size} if about.get("fixed_input_size") else {})
        return timm.create_model(name, pretrained=pretrained, **options), {
            "model_name": architecture,
            **options,
        }
    except Exception as error:  # timm, the hub client and its HTTP library each have their own types.
        raise UserError(f"Cannot load the model {name}: {error} Offline, use model.weights.") from None
