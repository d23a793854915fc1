"""Safetensors files that carry a versioned description, and are written atomically."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import safetensors

from rcal_dist.errors import UserError
from rcal_dist.storage import atomic

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

FORMAT_VERSION = 2


def save_tensors(path: Path, tensors: Mapping[str, Tensor], **description: Any) -> None:
    from safetensors.torch import save_file  # Here, so that reading arrays needs no torch.

    # One metadata key, because safetensors writes several in no fixed order.
    metadata = {"rcal": json.dumps({"format_version": FORMAT_VERSION, **description})}
    with atomic.replacing(path) as temporary:
        temporary.touch()
        usual_mode = temporary.stat().st_mode
        try:
            save_file(_on_host(tensors), temporary, metadata)
        except safetensors.SafetensorError as error:
            raise UserError(f"Cannot write {path}: {error}. What was saved before is unharmed.") from None
        temporary.chmod(usual_mode)  # safetensors would leave it readable by its owner alone.


def save_arrays(path: Path, arrays: Mapping[str, NDArray[Any]], **description: Any) -> None:
    import torch

    save_tensors(
        path, {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}, **description
    )


def load_tensors(
    path: Path, kind: Literal["pt", "numpy"] = "pt", names: Collection[str] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, kind) as file:
            description = json.loads((file.metadata() or {})["rcal"])
            tensors = {name: file.get_tensor(name) for name in names or file.keys()}
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is not a whole file written by rcal: {error}") from None
    if description["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} is in a newer format. Upgrade rcal to open it.")
    return tensors, description


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copied, because under ZeRO the weights are views of one buffer, which safetensors refuses."""
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
