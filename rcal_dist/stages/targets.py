"""What each image is trained towards, and how strongly, where no teacher says otherwise."""

import torch

from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.method.audit import Audit
from rcal_dist.stages.audit import stored_audit
from rcal_dist.stages.held_out import NO_IDS, Ids
from rcal_dist.stages.job import Job
from rcal_dist.tasks.finetune import Targets

PSEUDO_LABEL_THRESHOLD = 0.9


def targets(job: Job, held_out: Ids = NO_IDS) -> Targets:
    """The audit's trust in each label. What a label loses may go to a pseudo-label."""
    labels = torch.from_numpy(job.train.labels).long()
    trust, labels = (labels != UNKNOWN).float(), labels.clamp_min(0)
    alternative, pseudo = labels, torch.zeros(len(labels))
    if job.config.uses("audit"):
        found = stored_audit(job)
        alternative, trust = found.alternative_label, found.weight
        if job.config.uses("pseudo_labels"):
            sure = found.mislabelled & (found.alternative_probability > PSEUDO_LABEL_THRESHOLD)
            pseudo = (1 - trust) * sure
    weights = torch.stack([trust, pseudo], 1).index_fill_(0, torch.from_numpy(held_out), 0)
    return Targets(torch.stack([labels, alternative], 1), weights)


def lenient_targets(job: Job, found: Audit, held_out: Ids) -> Targets:
    """For the class means of trained features, where the images that were trusted have drawn together.

    New images have not. The square root keeps hard but right ones, as it does within the audit.
    """
    labels = torch.from_numpy(job.train.labels).long()
    trust = (1 - found.score * found.informative).sqrt() * (labels != UNKNOWN)
    return Targets(labels.clamp_min(0)[:, None], trust.index_fill_(0, torch.from_numpy(held_out), 0)[:, None])
