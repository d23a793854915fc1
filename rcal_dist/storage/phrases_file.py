"""`phrases/phrases.safetensors`: the image-text model's features of the class names and other phrases."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rcal_dist.storage.tensor_file import load_tensors, save_tensors


class Phrases(NamedTuple):
    words: list[str]  # [P]
    owners: NDArray[np.int64]  # [P] A class, or one of the negative kinds in `method/phrases.py`.
    features: NDArray[np.float32]  # [P, D] Of unit length.
    scale: float  # Logits per unit of cosine.
    model: str

    def save(self, path: Path) -> None:
        import torch  # Here, so that the review page starts without it.

        tensors = {"owners": torch.from_numpy(self.owners), "features": torch.from_numpy(self.features)}
        save_tensors(path, tensors, words=self.words, scale=self.scale, model=self.model)

    @classmethod
    def load(cls, path: Path) -> Self:
        tensors, about = load_tensors(path, "numpy")
        return cls(about["words"], tensors["owners"], tensors["features"], about["scale"], about["model"])
