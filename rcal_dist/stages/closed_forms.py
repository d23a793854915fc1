"""The parts of a classifier that are computed from class means: its prototypes, and its outlier head."""

import torch

from rcal_dist.method.audit.class_means import ClassMeans, Labelled, class_means
from rcal_dist.method.audit.outlier_detector import outlier_detector
from rcal_dist.method.audit.space import Embeddings
from rcal_dist.method.prototypes import prototype_classifier
from rcal_dist.models.classifier import Classifier, OutlierHead
from rcal_dist.stages.audit import stored_audit
from rcal_dist.stages.embed import stored_embeddings
from rcal_dist.stages.job import Job
from rcal_dist.tasks.finetune import Targets


def start_from_prototypes(job: Job, model: Classifier, trusted: Targets) -> None:
    """A head that starts at zero would pull the features apart while it learns (Kumar et al., 2022)."""
    model.head.blend(*prototype_classifier(*_means(job, stored_embeddings(job), trusted)), 1)


def add_closed_forms(job: Job, model: Classifier, embeddings: Embeddings, trusted: Targets) -> None:
    """From where the features are now: training has moved them away from z⁰ and its Gaussians."""
    rows, means = _means(job, embeddings, trusted)
    junk = stored_audit(job).outlier_probability if job.config.uses("audit") else torch.zeros(len(job.train))
    model.outlier = OutlierHead(*outlier_detector(rows, means, junk))
    if job.config.uses("prototypes"):
        model.head.blend(*prototype_classifier(rows, means), 0.5)


def _means(job: Job, embeddings: Embeddings, trusted: Targets) -> tuple[Labelled, ClassMeans]:
    labels, trust = (column[:, 0] for column in trusted)
    rows = Labelled(embeddings, labels, trust, len(job.train.classes))
    return rows, class_means(rows, job.world.own_rows(len(job.train)), job.world.all_reduce_sum)
