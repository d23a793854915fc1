"""Two closed-form models on the class means of unit-length features, for the finished classifier."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit.class_means import ClassMeans
from rcal_dist.method.audit.junk import most_probable
from rcal_dist.method.audit.space import SAMPLE_ROWS, AllReduce, Embeddings, blocks, sample_rows
from rcal_dist.method.audit.transitions import sum_by

LOGITS_PER_COSINE = 20.0
SHRINKAGE = 0.3  # Added to every eigenvalue of the covariance, in mean eigenvalues.
LEAST_OUTLIER_SHARE = 0.05
CALIBRATION_ROWS = 8192


class Labelled(NamedTuple):
    embeddings: Embeddings
    labels: Tensor  # [N]
    weight: Tensor  # [N] The trust in each label.
    num_classes: int


def class_means(rows: Labelled, mine: Tensor, all_reduce: AllReduce) -> ClassMeans:
    """This rank reads the rows `mine`."""
    embeddings, labels, weight, size = rows
    sums = torch.zeros(size, embeddings.shape[1])
    for ids, z in blocks(embeddings, mine):
        sums.index_add_(0, labels[ids], z * weight[ids, None])
    return ClassMeans(all_reduce(sums), sum_by(labels, weight, size), sum_by(labels, weight**2, size))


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


def outlier_detector(rows: Labelled, of: ClassMeans, junk: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix [K, D] and a bias: the log odds of "no class" are bias − max(matrix · z).

    They are calibrated on the audit's `junk` [N], topped up with decoys: rows whose best class is hidden.
    """
    directions = of.sums / (of.weight_sums.clamp_min(1e-9) * of.lengths)[:, None]
    sample, pieces = sample_rows(len(junk), CALIBRATION_ROWS, seed=0), []
    for ids, z in blocks(rows.embeddings, sample):
        labels = rows.labels[ids]
        fits = (z @ directions.T).scatter_(
            1, labels[:, None], of.fit(z, labels, labels, rows.weight[ids])[:, None]
        )
        pieces.append(F.pad(fits, (0, 1)).topk(2).values)
    best, decoy = torch.cat(pieces).T
    junk, spread = junk[sample], best.std(correction=0) + 1e-3
    # Where classes look alike, a foreign image fits worse than a decoy does: anywhere from there down to 0.
    decoy = decoy * torch.linspace(0, 1, len(decoy)) ** 0.25
    decoy_weight = (LEAST_OUTLIER_SHARE - junk.mean()).clamp_min(0)

    def loss(theta: Tensor) -> Tensor:
        real, hidden = theta[0] - theta[1].exp() * (torch.stack([best, decoy]) - best.mean()) / spread
        return (F.softplus(real) - junk * real + decoy_weight * F.softplus(-hidden)).sum()

    bias, log_slope = most_probable(loss, means=[-4, 1], deviations=[5, 1])
    slope = log_slope.exp() / spread
    return slope * directions, bias + slope * best.mean()
