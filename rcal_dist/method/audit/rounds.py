"""The audit's passes over the embeddings. Memory grows with N and with K², never with N × K."""

import torch
from torch import Tensor

from rcal_dist.method.audit.duplicates import find_duplicates
from rcal_dist.method.audit.evidence import Classifiers
from rcal_dist.method.audit.findings import Audit, Findings
from rcal_dist.method.audit.noise import NoiseModel, joint_counts
from rcal_dist.method.audit.space import Embeddings, Total, blocks, fit_space, sample_rows

MAX_CLASSES = 10_000
ROUNDS = 5
EM_STEPS = 6
EM_CELLS = 2**21  # Rows × classes that EM holds in memory.
REFIT_POWER = 0.5


def audit(
    embeddings: Embeddings, y: Tensor, num_classes: int, mine: Tensor, total: Total, seed: int
) -> Audit:
    """Audit the labels y [N] against finite embeddings [N, D] of any scale.

    Each rank passes the whole arrays, the row numbers that are its own, and a sum over the ranks.
    """
    count, dim = embeddings.shape
    space = fit_space(embeddings, mine, total, seed)

    length, leverage, weight = torch.zeros(count), torch.zeros(count), torch.ones(count)
    sums = torch.zeros(num_classes, dim)
    for index, z in blocks(embeddings, mine):
        length[index], leverage[index] = space.measure(z)
        sums.index_add_(0, y[index], space.centre(z) / length[index, None])

    def examine(index: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        x = space.centre(z).div_(length[index, None])
        return x, classifiers.evidence(x, y[index], weight[index], leverage[index])

    in_sample = torch.zeros(count, dtype=torch.bool)
    in_sample[sample_rows(count, max(EM_CELLS // num_classes, 1024), seed)] = True
    sample = mine[in_sample[mine]]
    given = torch.bincount(y, minlength=num_classes).float()
    model, findings = NoiseModel(given), Findings(count, num_classes)
    outside = torch.zeros(2, num_classes, num_classes)
    for round_ in range(ROUNDS):
        mass = total(torch.zeros(num_classes).index_add_(0, y[mine], weight[mine]))
        classifiers = Classifiers(space, total(sums), mass, count)

        # Incremental EM: many steps on the sample, with the other rows' counts from the last pass.
        parts = [examine(*block)[1] for block in blocks(embeddings, sample)]
        evidence = torch.cat([torch.empty(2, 0, num_classes), *parts], 1)
        if round_ == 0:
            own = evidence[0].gather(1, y[sample, None])[:, 0]
            informative = _beats_chance(own, given[y[sample]], total)
        for _ in range(EM_STEPS):
            p, q = model.posterior(evidence, y[sample])
            model.step_blend(evidence, p, q, total)
            # Until the blend is calibrated, its overconfidence would be taken for label noise.
            if round_:
                model.fit_noise(total(joint_counts(p, q, y[sample]) + outside))

        sums, outside = torch.zeros_like(sums), torch.zeros_like(outside)
        for index, z in blocks(embeddings, mine):
            x, evidence = examine(index, z)
            p, q = model.posterior(evidence, y[index])
            support = model.support(evidence, y[index])
            if round_ == ROUNDS - 1:
                findings.add(index, y[index], q, support, evidence[0], length[index])
                continue
            # The square root keeps hard but right rows, without which a class shrinks to its core.
            weight[index] = support.maximum(q.gather(1, y[index, None])[:, 0] ** REFIT_POWER)
            sums.index_add_(0, y[index], x.mul_(weight[index, None]))
            rest = ~in_sample[index]
            outside += joint_counts(p[rest], q[rest], y[index][rest])
    duplicate_of = find_duplicates(embeddings, space, mine, total, seed)
    return findings.finish(y, duplicate_of, informative, total)


def _beats_chance(own_cosines: Tensor, class_sizes: Tensor, total: Total) -> bool:
    """Test that rows lean towards their own label's prototype; if not, any noise rate fits."""
    # A dominant class sits at the centre, where cosines say little, so its rows count for less.
    terms = own_cosines * class_sizes.rsqrt()
    first, second = total(torch.stack([terms.sum(), terms.square().sum()]))
    # One standard error. Each pair of rows enters the sum twice, which doubles its variance.
    return bool(first > (2 * second).sqrt())
