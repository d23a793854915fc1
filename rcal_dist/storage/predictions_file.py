"""`evaluate/predictions.safetensors`: what a score was counted from, for comparing runs and for review."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rcal_dist.storage import migrate
from rcal_dist.storage.tensor_file import load_tensors, save_arrays

Ints = NDArray[np.integer]


@dataclass(frozen=True)
class Predictions:
    """For N images that the model did not train on."""

    classes: list[str]
    hashes: NDArray[np.uint64]
    predicted: Ints
    draws: Ints  # [N, M] Draws of the true class, where −1 is none. A test set has one: its label.
    counts: Ints  # [K] Images a class. A class without any counts in no mean.
    systematic_error: NDArray[np.floating] = field(default_factory=lambda: np.zeros(1))
    noise: float = 0.0
    verified: Ints | None = None  # [N] The class of an image that came as verified, else −2.
    blind_draws: Ints | None = None  # Made without any label. Only if the verified are a random sample.
    design: dict[str, NDArray[np.floating]] = field(default_factory=dict)  # The fields of `Design`.

    def save(self, path: Path) -> None:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        arrays |= {f"design.{name}": value for name, value in self.design.items()}
        save_arrays(path, arrays, classes=self.classes, noise=self.noise)

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays, about = load_tensors(path, "numpy")
        design = {name.partition(".")[2]: arrays.pop(name) for name in list(arrays) if "." in name}
        return cls(
            classes=about["classes"], noise=about["noise"], design=design, **migrate.predictions(arrays)
        )
