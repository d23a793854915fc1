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
from rcal_dist.storage.tensor_file import save_tensors

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BACKBONE_PREFIX = "encoder.backbone."  # Of its weights in a classifier's file.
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
        self.library = next(iter(self.description), None)  # None for rcal's own networks.
        trained_with = getattr(self.backbone, "pretrained_cfg", {})
        self.register_buffer("mean", torch.tensor(trained_with.get("mean", IMAGENET_MEAN)).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(trained_with.get("std", IMAGENET_STD)).view(3, 1, 1))
        self.is_random, random_state = False, torch.get_rng_state()
        try:
            with torch.no_grad():
                self.dim: int = self.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"{name} cannot take images of data.image_size={image_size}: {error}") from None
        self.is_random = not torch.get_rng_state().equal(random_state)  # It draws numbers even in eval mode.

    def forward(self, images: Tensor) -> Tensor:
        """[B, 3, S, S] in [0, 1] → [B, dim] float32."""
        return F.normalize(self.raw(images), dim=1)

    def raw(self, images: Tensor) -> Tensor:
        """At the length that the backbone gives them. Only its arithmetic may be in bf16."""
        # Channels-last input selects those kernels throughout. DeepSpeed needs the weights left contiguous.
        images = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            features = self._seeded(images) if self.is_random and not self.training else self.backbone(images)
        return features.float()

    @property
    def is_derandomised(self) -> bool:
        """Whether its library, left alone, would give an image another embedding each time."""
        return self.is_random or "mask_ratio" in self.description.get("transformers", {}).get("config", {})

    def _seeded(self, images: Tensor) -> Tensor:
        """Each image meets the same random numbers, whatever its place in the batch."""
        features = []
        with torch.random.fork_rng([images.device] if images.is_cuda else []):
            for image in images.split(1):
                torch.manual_seed(0)
                features.append(self.backbone(image))
        return torch.cat(features)

    def backbone_weights(self) -> dict[str, Tensor]:
        """Named as in the files of the backbone's library, which its later versions can read."""
        if self.library:
            return _builder(self.library).to_checkpoint(self.backbone)
        return self.backbone.state_dict()

    def save_backbone(self, path: Path) -> None:
        save_tensors(path, self.backbone_weights(), backbone=self.name)

    def load_backbone(self, path: Path) -> None:
        """From a file of the backbone's library, or one that rcal wrote. A classifier in it is ignored."""
        try:
            weights = safetensors.torch.load_file(path)
        except safetensors.SafetensorError:
            raise UserError(f"{path} is not a safetensors file. Pickled weights are never opened.") from None
        self.set_backbone_weights(weights, path)

    def set_backbone_weights(self, weights: dict[str, Tensor], source: Path) -> None:
        """`source` is for the error message."""
        for prefix in BACKBONE_PREFIX, "backbone.":
            weights = {
                k.removeprefix(prefix): w for k, w in weights.items() if k.startswith(prefix)
            } or weights
        weights = self.converted(weights)
        if unfit := self._unfit(weights):
            raise UserError(
                f"{source} does not fit {self.name}: it lacks {some_of(unfit, 3)}, or has them in another "
                "shape. Set model.name to the model that these weights are of."
            )
        self.backbone.load_state_dict(weights, strict=False)

    def converted(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """If they do not fit as they are, the backbone's library gives them today's names and shapes."""
        if not (self.library and self._unfit(weights)):
            return weights
        with torch.random.fork_rng([]):
            return _builder(self.library).from_checkpoint(
                self.backbone, self.description[self.library], weights
            )

    def _unfit(self, weights: dict[str, Tensor]) -> list[str]:
        return [
            name
            for name, own in self.backbone.state_dict().items()
            if not name.endswith("num_batches_tracked")
            and (name not in weights or weights[name].shape != own.shape)
        ]


def own_image_size(name: str) -> int:
    """The size that a backbone was trained at.

    timm lists DINOv2 at 518 px, but most of its training was at 224.
    """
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
        raise UserError(
            f"Cannot load the model {name}: {error} Offline, set model.name to a folder that holds the "
            "model, or model.weights to its file."
        ) from None
