"""A trained classifier with its preprocessing: images as people have them in, class names out."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import pandas as pd
import torch
from torch import Tensor

from rcal_dist.data.transforms.central import View, as_floats
from rcal_dist.errors import UserError
from rcal_dist.models.classifier import Classifier
from rcal_dist.serving.images import AnyImage, batch_of, listed, pixels_of
from rcal_dist.storage.layout import CURRENT_MODEL, MODEL_FILE

PIXELS_PER_BATCH = 2**20


def model_file(path: Path) -> Path:
    """Of a run's folder or an export's, or the file itself."""
    for candidate in path, path / CURRENT_MODEL, path / MODEL_FILE:
        if candidate.is_file():
            return candidate
    raise UserError(f"{path} {'holds no finished model' if path.exists() else 'does not exist'}.")


class Model(Classifier):
    """A torch module, with `classes`. `model(model.preprocess(images))` gives the logits."""

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls.load(model_file(path))

    def preprocess(self, images: Iterable[AnyImage] | AnyImage) -> Tensor:
        """Images as `predict` takes them → [B, 3, S, S] in [0, 1]. A bad one raises `ValueError`."""
        return as_floats(torch.stack([pixels_of(image, self.view) for image in listed(images)]))

    def predict(self, images: Iterable[AnyImage] | AnyImage, top_k: int = 5) -> pd.DataFrame:
        """A row for each image, with the columns of `rcal predict`. A bad image has only its `error`."""
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}.")
        images = listed(images)
        size = max(PIXELS_PER_BATCH // self.encoder.image_size**2, 1)
        batches = (batch_of(images[start : start + size], self.view) for start in range(0, len(images), size))
        rows = [row for pixels, errors in batches for row in self.rows(pixels, errors, top_k)]
        return pd.DataFrame(rows, columns=self.columns(top_k)).astype({"outlier_probability": float})

    def outlier_probability(self, images: Tensor) -> Tensor:
        """[B]: that each preprocessed image is of none of the classes. NaN for a model of release 0.1."""
        return self._outlier_probability(self.encoder(images))

    def _outlier_probability(self, features: Tensor) -> Tensor:
        return self.outlier(features) if self.outlier else features.new_full((len(features),), torch.nan)

    @property
    def view(self) -> View:
        return View(self.encoder.image_size, self.crop_fraction, self.fit)

    def columns(self, top_k: int) -> list[str]:
        suffixes = ["", *(f"_{place}" for place in range(2, min(top_k, len(self.classes)) + 1))]
        return [name + suffix for suffix in suffixes for name in ("label", "probability")] + [
            "error",
            "outlier_probability",
        ]

    def rows(self, pixels: Tensor, errors: Sequence[str], top_k: int) -> Iterator[list[object]]:
        """The table's rows, with the cells of `columns`, for the output of `batch_of`."""
        with torch.no_grad():
            features = self.encoder(as_floats(pixels.to(self.head.weight.device)))
            probabilities, labels = self.head(features).softmax(1).topk(min(top_k, len(self.classes)))
        outliers = self._outlier_probability(features).tolist()
        for best, chances, outlier, error in zip(
            labels.tolist(), probabilities.tolist(), outliers, errors, strict=True
        ):
            cells = [
                cell for k, p in zip(best, chances, strict=True) for cell in (self.classes[k], round(p, 6))
            ]
            known = self.outlier and not error
            yield [*([None] * len(cells) if error else cells), error, round(outlier, 6) if known else None]
