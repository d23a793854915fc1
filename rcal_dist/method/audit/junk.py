"""The probability that a row is of no class. Junk is two more outcomes of the noise model, fitted together.

Distant junk lies far from every class, and its label is often random. Its odds are also fitted to decoys
(Elias and Gygi, 2007): a row whose class is hidden is junk to the other classes, so its distance from them
shows how far junk lies.

Misnamed junk looks like the rest of its label, as crisp packets do under "jalapeno". Only the name tells.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit.posterior_mode import posterior_mode
from rcal_dist.method.audit.transitions import quantile_by, sum_by

PRIOR_ROWS = 10.0  # With less junk than this, every label is presumed to have the same share of it.
EM_STEPS = 5
HALF_WHITENED_CLASSES = 50
NEAREST_SHARE = 0.25  # A class's looseness is read from its nearest rows, since the others may be junk.
CAUTION = 1.0  # Nats that a junk row costs if every decoy passes for a member.
FAR_DEVIATIONS, LOG_ODDS_A_DEVIATION = 5.0, 3.0


class Parameters(NamedTuple):
    """Slopes are before a softplus, and shares are log odds."""

    distant_bias: Any
    distance_slope: Any
    like_junk_slope: Any
    distant_share: Any  # Of all rows, as the decoys show it.
    on_topic: Any  # The share of distant junk that is labelled as a member would be.
    misnamed_bias: Any
    misnamed_like_junk_slope: Any


START = Parameters(-2, 3, 0, -2, 0, -3, 0)  # With some junk, since at none the gradient vanishes.
PRIOR_MEAN = Parameters(-6, 1, 0, -3, 0, -6, 0)
PRIOR_DEVIATION = Parameters(3, 3, 1, 3, 1, 3, 1)


class JunkFeatures(NamedTuple):
    """Each is [N]."""

    distance: Tensor  # To the mean of the likeliest class.
    decoy_distance: Tensor  # The same with that class hidden, under a random label.
    whitened_distance: Tensor  # Both again, as minus the cosine in the audit's own space.
    whitened_decoy_distance: Tensor
    like_junk: Tensor  # Ridge regression on the other rows' junk of the last round.
    random_label: Tensor  # The label's log likelihood ratio: drawn at random, against given to a member.
    misplaced: Tensor  # The probability that the row is of another class than its likeliest.
    by_name: Tensor  # The log likelihood ratio of the fit to the class's name: junk against member.
    understood: Tensor  # From 0 to 1: how far that name counts.


def less_looseness(rows: JunkFeatures, classes: Tensor, decoys: Tensor, labels: Tensor) -> JunkFeatures:
    """With each whitened distance less what is usual for its class, or a loose class would pass for junk.

    `classes` and `decoys` [N] are what the distances are to. The raw ones stay: where classes are few, and
    these count most, a loose class is often one that has junk.
    """
    size, agrees = int(max(classes.max(), decoys.max())) + 1, classes == labels
    counts = classes[agrees].bincount(minlength=size)
    level = quantile_by(classes[agrees], rows.whitened_distance[agrees], NEAREST_SHARE, size)
    looseness = (level - level[counts > 0].median().nan_to_num()) * counts / (counts + PRIOR_ROWS)
    return rows._replace(
        whitened_distance=rows.whitened_distance - looseness[classes],
        whitened_decoy_distance=rows.whitened_decoy_distance - looseness[decoys],
    )


def junk_probability(features: JunkFeatures, labels: Tensor, given: Tensor, sample: Tensor) -> Tensor:
    """[N], from a model fitted on the rows `sample`. `given` [K] counts the labels."""
    # Between tight classes, junk can lie far from all members and yet nearer than any decoy.
    far = LOG_ODDS_A_DEVIATION * (deviations(features.distance, among=features.distance) - FAR_DEVIATIONS)
    far = (far.sigmoid() * (1 - features.understood)).logit(1e-30).clamp_max(30)
    distance, decoy_distance = _distances(features, int(given.count_nonzero()))
    features = features._replace(
        distance=distance, decoy_distance=decoy_distance, like_junk=_standardised(features.like_junk)
    )
    sampled = JunkFeatures(*(column[sample].double() for column in features))
    # Where decoys pass for members, any share of junk fits them. So a junk row then has a cost.
    cost = CAUTION * (sampled.decoy_distance < sampled.distance.median()).double().mean()
    theta = Parameters(*posterior_mode(partial(_loss, sampled, cost), START, PRIOR_MEAN, PRIOR_DEVIATION))
    log_odds, shares = (
        (_prior(theta, features) + _evidence(theta, features)).logsumexp(0),
        given / given.sum(),
    )
    log_odds = log_odds.maximum(far)
    junk = log_odds.sigmoid()
    for _ in range(EM_STEPS):  # For each label's share of the junk.
        of_junk = (sum_by(labels, junk, len(given)) + PRIOR_ROWS * shares) / (junk.sum() + PRIOR_ROWS)
        junk = (log_odds + (of_junk / shares)[labels].log()).sigmoid()
    return junk


def _distances(rows: JunkFeatures, classes: int) -> Tensor:
    """[2, N], standardised: the rows' and the decoys'. The more classes, the more whitening counts.

    Among many classes, some raw mean lies near every row, so hard members look like decoys. Among few, a
    whitened row points away from the other classes, so decoys do not look like junk.
    """
    raw = _standardised(torch.stack([rows.distance, rows.decoy_distance]))
    whitened = _standardised(torch.stack([rows.whitened_distance, rows.whitened_decoy_distance]))
    return _standardised(raw.lerp(whitened, classes / (classes + HALF_WHITENED_CLASSES)))


def _loss(rows: JunkFeatures, cost: Tensor, values: Tensor) -> Tensor:
    """The negative log likelihood of the labels and the names' fits, and of telling rows from decoys."""
    theta = Parameters(*values)
    by_kind = _prior(theta, rows)
    prior, posterior = by_kind.logsumexp(0), (by_kind + _evidence(theta, rows)).logsumexp(0)
    of_evidence = F.softplus(prior) - F.softplus(posterior)
    # Junk and misplaced members lie as decoys do. So the rows' density over the decoys' is their share of all
    # rows, over their share at that distance.
    share = theta.distant_share.sigmoid() + rows.misplaced.mean()
    at_row, at_decoy = (
        share.log() - F.logsigmoid(_by_distance(theta, distance))
        for distance in (rows.distance, rows.decoy_distance)
    )
    return (of_evidence + F.softplus(-at_row) + F.softplus(at_decoy) + cost * prior.sigmoid()).sum()


def _by_distance(theta: Parameters, distance: Tensor) -> Tensor:
    return theta.distant_bias + F.softplus(theta.distance_slope) * distance


def _prior(theta: Parameters, rows: JunkFeatures) -> Tensor:
    """[2, N]: the log odds of each kind of junk against a member, before the label and the name are seen."""
    distant = _by_distance(theta, rows.distance) + F.softplus(theta.like_junk_slope) * rows.like_junk
    # Of the rows that lie as decoys do, some are members that were put with the wrong class.
    misplaced = (rows.misplaced.mean() + 1e-9).log() - F.logsigmoid(theta.distant_share)
    distant = -torch.logaddexp(misplaced, F.softplus(misplaced) - distant)
    misnamed = theta.misnamed_bias + F.softplus(theta.misnamed_like_junk_slope) * rows.like_junk
    return torch.stack([distant, misnamed + rows.understood.clamp_min(1e-30).log()])


def _evidence(theta: Parameters, rows: JunkFeatures) -> Tensor:
    """[2, N]: what the label and the name add to them."""
    by_label = _log_mixture(-theta.on_topic, rows.random_label)
    return torch.stack([by_label + _log_mixture(rows.understood.logit(1e-6), rows.by_name), rows.by_name])


def _log_mixture(log_odds: Tensor, log_ratio: Tensor) -> Tensor:
    """The log likelihood ratio of a witness that speaks with these odds, and otherwise says nothing."""
    return F.softplus(log_odds + log_ratio) - F.softplus(log_odds)


def _standardised(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std(correction=0) + 1e-6)


def deviations(distance: Tensor, among: Tensor) -> Tensor:
    """Robust z-scores, by the median and the median absolute deviation of `among`."""
    middle = among.median()
    return (distance - middle) / (1.4826 * (among - middle).abs().median()).clamp_min(0.05 * middle + 1e-6)
