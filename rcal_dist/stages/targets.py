"""What each image is trained towards, and how strongly, where no teacher says otherwise."""

import numpy as np
import torch

from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.method.audit import Audit
from rcal_dist.stages.audit import stored_audit
from rcal_dist.stages.held_out import NO_IDS, Ids
from rcal_dist.stages.job import Job
from rcal_dist.tasks.finetune import Targets

SURE = 0.9
FALSE_ALARMS = 0.05  # The audit flags a few percent of a class's right labels: its hardest images.


def targets(job: Job, held_out: Ids = NO_IDS) -> Targets:
    """The audit's trust in each label. What a label loses may go to a pseudo-label."""
    labels = torch.from_numpy(job.train.labels).long()
    labelled, labels = labels != UNKNOWN, labels.clamp_min(0)
    trust = labelled.float()
    alternative, pseudo = labels, torch.zeros(len(labels))
    if job.config.uses("audit"):
        found = stored_audit(job)
        alternative, trust = found.alternative_label, found.weight
        if not job.config.uses("teacher") and trains_on_clean_labels(job, found):
            trust = trust.masked_fill(labelled & (found.score <= SURE), 1)
        if job.config.uses("pseudo_labels"):
            sure = found.mislabelled & (found.alternative_probability > SURE)
            pseudo = (1 - trust) * sure
    weights = torch.stack([trust, pseudo], 1).index_fill_(0, torch.from_numpy(held_out), 0)
    return Targets(torch.stack([labels, alternative], 1), weights)


def trains_on_clean_labels(job: Job, found: Audit) -> bool:
    """Whether the backbone trains, and the flags could all be false alarms. It learns most from such images.

    Every class counts alike, since a few wrong labels from the large classes can flood a rare one.
    """
    if job.config.finetune.head_only or not found.informative:
        return False
    ids, counts = job.train.labelled, job.train.class_counts
    flagged = np.bincount(job.train.labels[ids], found.flagged[ids], len(counts))
    return bool(np.mean(flagged[counts > 0] / counts[counts > 0]) < FALSE_ALARMS)


def lenient_targets(job: Job, found: Audit, held_out: Ids) -> Targets:
    """For the class means of trained features, where the images that were trusted have drawn together.

    New images have not. The square root keeps hard but right ones, as it does within the audit.
    """
    labels = torch.from_numpy(job.train.labels).long()
    trust = (1 - found.score * found.informative).sqrt() * (labels != UNKNOWN)
    return Targets(labels.clamp_min(0)[:, None], trust.index_fill_(0, torch.from_numpy(held_out), 0)[:, None])
