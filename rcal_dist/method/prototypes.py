"""A nearest-mean classifier on unit-length features, to average with the trained head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit.class_means import ClassMeans, Labelled
from rcal_dist.method.audit.space import SAMPLE_ROWS, blocks, sample_rows

LOGITS_PER_COSINE = 20.0
SHRINKAGE = 0.3  # Added to every eigenvalue of the covariance, in mean eigenvalues.


def prototype_classifier(rows: Labelled, of: ClassMeans) -> tuple[Tensor, Tensor]:
    """The matrix [K, D] and bias [K] of the cosine to each mean, after whitening within classes as in LDA.

    A mean needs few images, so this steadies the rare classes.
    """
    present, dim = of.weight_sums > 0, of.sums.shape[1]
    means = of.sums / of.weight_sums[:, None].clamp_min(1e-9)
    centre = means[present].mean(0)  # Seen from the mean row, a dominant class would have no direction.
    within, total = torch.zeros(dim, dim), torch.tensor(1e-9)
    for ids, z in blocks(rows.embeddings, sample_rows(len(rows.labels), SAMPLE_ROWS, seed=0)):
        residuals = (z - means[rows.labels[ids]]) * rows.weight[ids, None].sqrt()
        within.addmm_(residuals.T, residuals)
        total += rows.weight[ids].sum()
    values, vectors = torch.linalg.eigh(within.double() / total)
    shrunk = values + SHRINKAGE * values.mean() + 1e-6 / dim
    whiten = (vectors / shrunk.sqrt()).float()
    whitened = (means - centre) @ whiten * present[:, None]
    usual_length = (whitened[present].square().sum(1).mean() + (values / shrunk).sum()).sqrt().clamp_min(1e-6)
    matrix = LOGITS_PER_COSINE * F.normalize(whitened) @ whiten.T / usual_length.float()
    return matrix, -matrix @ centre
