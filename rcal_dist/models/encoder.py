"""The paper's f: images in, unit-length features out."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcal_dist.errors import UserError, some_of
from rcal_dist.models import small
from rcal_dist.models.single_pixel import skip_padding_taps

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LIBRARIES = "timm", "transformers"
USUAL_SIZE, LARGEST_OWN_SIZE = 224, 512

Description = dict[str, dict[str, Any]]  # What a library needs to rebuild a network, under its name.


class Encoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, image_size: int, pretrained: bool = False, description: Description | None = None
    ) -> None:
        """`description`, from an earlier encoder of this name, rebuilds it without its hub or folder."""
        super().__init__()
        self.name, self.image_size = name, image_size
        self.bf16 = False
        self.backbone, self.description = _backbone(name, image_size, pretrained, description or {})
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
        """Weights in their library's naming, or from a file that rcal wrote. A classifier is ignored."""
        try:
            weights = safetensors.torch.load_file(path)
        except safetensors.SafetensorError:
            raise UserError(f"{path} is not a safetensors file. Pickled weights are never opened.") from None
        weights = {key.removeprefix("encoder.").removeprefix("backbone."): w for key, w in weights.items()}
        if "transformers" in self.description:
            weights = {f"model.{key.removeprefix('model.')}": w for key, w in weights.items()}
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


def own_image_size(name: str) -> int:
    """The size that a backbone was trained at. DINOv2 is listed at 518 px, but learnt mostly at 224."""
    if name in small.BACKBONES:
        return 32
    with _loading(name):
        size = _builder(_library_of(name)).own_size(name)
    return size if size and size <= LARGEST_OWN_SIZE else USUAL_SIZE


def _backbone(
    name: str, image_size: int, pretrained: bool, known: Description
) -> tuple[nn.Module, Description]:
    if name in small.BACKBONES:
        if pretrained:
            raise UserError(f"There are no published weights for {name}. Set model.pretrained=false.")
        return small.BACKBONES[name](), {}
    library = next(iter(known), _library_of(name))
    with _loading(name):
        if known:
            return _builder(library).build(known[library]), known
        description = _builder(library).describe(name, image_size)
        return _builder(library).build(description, name, pretrained), {library: description}


def _library_of(name: str) -> str:
    return "transformers" if "/" in name and ":" not in name and not name.startswith("timm/") else "timm"


def _builder(library: str) -> Any:
    """Imported late, because each library takes seconds."""
    return importlib.import_module(f"rcal_dist.models.{library}_backbone")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The libraries and their HTTP clients each have their own types.
        raise UserError(f"Cannot load the model {name}: {error} Offline, use model.weights.") from None
