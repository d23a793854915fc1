"""The audit's `findings.safetensors`, which training and the report read."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from rcal_dist.tensor_file import load_tensors, save_tensors

STORED_AS = {"alternative_label": "rival", "alternative_probability": "rival_probability"}


def save_findings(path: Path, findings: Mapping[str, Tensor]) -> None:
    save_tensors(path, {STORED_AS.get(name, name): tensor for name, tensor in findings.items()})


def load_findings(path: Path) -> dict[str, Tensor]:
    found = load_tensors(path)[0]
    for name, stored in STORED_AS.items():
        found[name] = found.pop(stored)
    if (joint := found.pop("joint", None)) is not None:  # Release 0.1 counted rows by (true class, label).
        flips = joint.T.clone().fill_diagonal_(0)
        found["confused_count"], found["confused_with"] = flips.topk(min(3, len(flips)))
        found |= {"class_sizes": joint.sum(1), "flips": flips.sum(1), "junk": 0 * flips.sum(1)}
        found["outlier_probability"] = found["outlier"].float()
    return found
