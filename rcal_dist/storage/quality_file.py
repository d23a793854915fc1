"""`quality/quality.safetensors`: each image's size, and whether it is blank, tiny or blurry."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rcal_dist.storage.tensor_file import load_tensors, save_arrays

KINDS = "", "blank", "tiny", "blurry"


class Quality(NamedTuple):
    kind: NDArray[np.uint8]  # [N] A place in KINDS.
    size: NDArray[np.int32]  # [N, 2] Width and height, upright.
    thumbnail: NDArray[np.uint8]  # [N, 64] Grey.

    def marks(self, kind: str) -> NDArray[np.bool_]:
        return self.kind == KINDS.index(kind)

    def save(self, path: Path) -> None:
        save_arrays(path, self._asdict())

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays: dict[str, Any] = load_tensors(path, "numpy")[0]
        return cls(**arrays)
