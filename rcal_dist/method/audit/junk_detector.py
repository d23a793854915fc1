"""How likely a new image is to be of no class, from its fit to the nearest class mean."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit.class_means import ClassMeans, Labelled, Own
from rcal_dist.method.audit.posterior_mode import posterior_mode
from rcal_dist.method.audit.space import blocks, sample_rows

LEAST_OUTLIER_SHARE = 0.05
CALIBRATION_ROWS = 8192


def junk_detector(rows: Labelled, classes: ClassMeans, junk: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix [K, D] and a bias: the log odds of "no class" are bias − max(matrix · unit z).

    They are calibrated on the audit's `junk` [N], topped up with decoys: rows whose best class is hidden.
    """
    directions = classes.means / classes.lengths[:, None]
    sample, pieces = sample_rows(len(junk), CALIBRATION_ROWS, seed=0), []
    for ids, z in blocks(rows.embeddings, sample):
        labels, weight, z = rows.labels[ids], rows.weight[ids], F.normalize(z)
        fits = (z @ directions.T).scatter_(
            1, labels[:, None], classes.fit(z, labels, Own(labels, weight, weight)).float()[:, None]
        )
        pieces.append(F.pad(fits, (0, 1)).topk(2).values)
    best, decoy = torch.cat(pieces).double().T  # In float32, rounding would decide where L-BFGS stops.
    junk, spread = junk[sample], best.std(correction=0) + 1e-3
    # Where classes look alike, a foreign image fits worse than a decoy does: anywhere from there down to 0.
    decoy = decoy * torch.linspace(0, 1, len(decoy)) ** 0.25
    decoy_weight = (LEAST_OUTLIER_SHARE - junk.mean()).clamp_min(0)

    def loss(theta: Tensor) -> Tensor:
        real, hidden = theta[0] - theta[1].exp() * (torch.stack([best, decoy]) - best.mean()) / spread
        return (F.softplus(real) - junk * real + decoy_weight * F.softplus(-hidden)).sum()

    bias, log_slope = posterior_mode(loss, start=[-4, 1], means=[-4, 1], deviations=[5, 1])
    slope = log_slope.exp() / spread
    return slope.float() * directions, (bias + slope * best.mean()).float()
