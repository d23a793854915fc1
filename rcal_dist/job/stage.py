"""What a stage declares about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rcal_dist.config import Config
from rcal_dist.job.job import Job

Inputs = dict[str, Any]


class Sizes(NamedTuple):
    images: int
    class_counts: NDArray[np.int64]
    dim: int
    backbone: int  # Bytes of its weights.
    activations: int  # Bytes that autograd keeps for one image.
    ranks: int


class Cost(NamedTuple):
    memory: int  # Bytes a rank.
    disk: int  # Bytes at the peak.
    steps: int = 0
    sent: int = 0  # Bytes that a rank reduces or exchanges in a step.


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    version: int  # Raise it when the same inputs come to give another result.
    reads: Callable[[Config], list[str]]  # Earlier stages.
    inputs: Callable[[Job], Inputs]  # The settings and data that it reads itself.
    writes: tuple[str, ...]
    cost: Callable[[Config, Sizes], Cost]
    run: Callable[[Job, Path], None]
    check: Callable[[Job], object] = lambda job: None  # Refuses what would make `run` fail.
    wanted: Callable[[Config], bool] = lambda config: False  # If not, it runs only for a stage that reads it.
    trains: bool = False  # Its result is never deleted, nor redone for a new version.
    kept: bool = False  # Outdated, it moves to `previous/` although it is no training.
    artifacts: tuple[str, ...] = ()  # For MLflow.


def names_stages(config: Config) -> list[str]:
    """What a stage reads to have the class names' evidence."""
    return ["text", "phrases"] if config.reads_names else []
