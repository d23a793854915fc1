"""What the finished stages have stored."""

import numpy as np
import torch
from numpy.typing import NDArray

from rcal_dist.job.job import Job
from rcal_dist.method.audit import Audit, Names
from rcal_dist.method.groups.grouping import Groups
from rcal_dist.storage import layout
from rcal_dist.storage.findings_file import load_findings
from rcal_dist.storage.phrases_file import Phrases
from rcal_dist.storage.quality_file import Quality
from rcal_dist.storage.rows import open_rows
from rcal_dist.storage.tensor_file import load_tensors


def stored_embeddings(job: Job, stage: str = "embed") -> NDArray[np.floating]:
    """[N, D]. Row i belongs to id i."""
    return open_rows(job.folder(stage) / layout.EMBEDDINGS_FILE)


def stored_names(job: Job, device: torch.device | str = "cpu") -> Names | None:
    """If the run reads the class names."""
    if not job.config.reads_names:
        return None
    phrases = Phrases.load(job.folder("phrases") / layout.PHRASES_FILE)
    tensors = (torch.from_numpy(each).to(device) for each in (phrases.features, phrases.owners))
    return Names(stored_embeddings(job, "text"), phrases.scale * next(tensors), next(tensors))


def stored_quality(job: Job) -> Quality:
    return Quality.load(job.folder("quality") / layout.QUALITY_FILE)


def stored_groups(job: Job) -> Groups:
    arrays = load_tensors(job.folder("neighbors") / layout.GROUPS_FILE, "numpy")[0]
    return Groups(*(arrays[name] for name in Groups._fields))


def stored_lof(job: Job) -> NDArray[np.float32]:
    return load_tensors(job.folder("lof") / layout.LOF_FILE, "numpy")[0]["lof"]


def stored_audit(job: Job, stage: str = "audit") -> Audit:
    found = load_findings(job.folder(stage) / layout.FINDINGS_FILE)
    return Audit(**{name: torch.from_numpy(array) for name, array in found.items()})


def sampled_features(job: Job) -> NDArray[np.floating]:
    """[K · samples a class, D], class after class."""
    return open_rows(job.folder("calibrate") / layout.FEATURES_FILE)
