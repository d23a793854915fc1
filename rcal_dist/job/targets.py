"""What each image is trained towards, and how strongly, where no teacher says otherwise."""

import torch

from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.errors import UserError
from rcal_dist.job.held_out import NO_IDS, Ids
from rcal_dist.job.job import Job
from rcal_dist.job.results import stored_audit
from rcal_dist.method.audit.class_means import ClassMeans, Labelled, class_means
from rcal_dist.method.audit.space import Embeddings
from rcal_dist.tasks.supervision import Targets

SURE = 0.9


def targets(job: Job, held_out: Ids = NO_IDS) -> Targets:
    """The audit's trust in each label. The weight that a label loses may go to a pseudo-label."""
    labels = torch.from_numpy(job.train.labels).long()
    labelled, labels = labels != UNKNOWN, labels.clamp_min(0)
    trust, alternative, pseudo = labelled.float(), labels, torch.zeros(len(labels))
    if job.config.uses("audit"):
        found = stored_audit(job)
        alternative, trust = found.alternative_label, found.weight
        if job.config.uses("pseudo_labels"):
            pseudo = (1 - trust) * (found.mislabelled & (found.alternative_probability > SURE))
        if job.config.learns_from_unlabelled:
            suggested = found.alternative_probability * ~found.outlier
            labels, trust = labels.where(labelled, alternative), trust.where(labelled, suggested)
        share = found.share(torch.from_numpy(job.train.labels).long())
        trust, pseudo = trust * share, pseudo * share
    return Targets(torch.stack([labels, alternative], 1), torch.stack([trust, pseudo], 1)).without(held_out)


def check_targets(job: Job) -> None:
    if not len(job.train.labelled) and not (job.config.reads_names and job.config.learns_from_unlabelled):
        raise UserError(
            "No image has a label, so only the class names can teach the model. That needs text.enabled=true "
            "and recipe=rcal+, as in the preset quickstart."
        )


def weighted_rows(job: Job, features: Embeddings, trusted: Targets) -> tuple[Labelled, ClassMeans]:
    """The features under their labels, with each class's weighted mean. The ranks split the rows."""
    rows = Labelled(features, trusted.classes[:, 0], trusted.weights[:, 0], len(job.train.classes))
    return rows, class_means(rows, job.world.own_rows(len(job.train)), job.world.all_reduce_sum)
