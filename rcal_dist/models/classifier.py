"""The finished model: the encoder f, the linear head h, and what is needed to use them."""

from pathlib import Path

from torch import Tensor, nn

from rcal_dist.models.encoder import Encoder
from rcal_dist.tensor_file import load_tensors, save_tensors

MODEL_FILE = "model.safetensors"


class Head(nn.Linear):
    """Unit features are scaled up first, so that one learning rate suits every backbone."""

    SCALE = 10

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.SCALE * input)


class Classifier(nn.Module):
    def __init__(self, encoder: Encoder, classes: list[str], crop_fraction: float) -> None:
        super().__init__()
        self.encoder, self.head = encoder, Head(encoder.dim, len(classes))
        self.classes, self.crop_fraction = classes, crop_fraction

    def forward(self, images: Tensor) -> Tensor:
        """[B, 3, S, S] in [0, 1] → logits [B, K], in the order of `classes`."""
        return self.head(self.encoder(images))

    def save(self, path: Path) -> None:
        save_tensors(
            path,
            self.state_dict(),
            backbone=self.encoder.name,
            image_size=self.encoder.image_size,
            crop_fraction=self.crop_fraction,
            classes=self.classes,
        )

    @classmethod
    def load(cls, path: Path) -> "Classifier":
        weights, about = load_tensors(path)
        model = cls(Encoder(about["backbone"], about["image_size"]), about["classes"], about["crop_fraction"])
        model.load_state_dict(weights)
        return model.eval()
