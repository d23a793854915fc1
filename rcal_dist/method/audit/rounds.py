"""The audit's passes over the embeddings. Memory grows with N and with K², never with N × K."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rcal_dist.method.audit.duplicates import find_duplicates
from rcal_dist.method.audit.evidence import Fit, Rows, prototype, terms
from rcal_dist.method.audit.findings import Audit, Findings
from rcal_dist.method.audit.noise import NoiseModel, joint_counts
from rcal_dist.method.audit.space import AllReduce, Embeddings, blocks, fit_space, sample_rows

MAX_CLASSES = 10_000
ROUNDS = 5
EM_STEPS = 6
EM_CELLS = 2**21  # Rows × classes that EM holds in memory.
REFIT_POWER = 0.5


def audit(
    embeddings: Embeddings, y: Tensor, num_classes: int, mine: Tensor, all_reduce: AllReduce, seed: int
) -> Audit:
    """Audit the labels y [N] against finite embeddings [N, D] of any scale, on the device of y.

    Each rank passes the whole arrays, the row numbers that are its own, and a sum over the ranks.
    """
    with y.device:
        found = _audit(embeddings, y, num_classes, mine, all_reduce, seed)
    return Audit(**{name: tensor.cpu() for name, tensor in vars(found).items()})


def _audit(
    embeddings: Embeddings, y: Tensor, num_classes: int, mine: Tensor, all_reduce: AllReduce, seed: int
) -> Audit:
    count, space = len(y), fit_space(embeddings, mine, all_reduce, seed)
    length, leverage, weight = torch.zeros(count), torch.zeros(count), torch.ones(count)
    sums = torch.zeros(num_classes, space.whiten.shape[1])
    for index, z in blocks(embeddings, mine):
        length[index], leverage[index] = space.measure(z)
        sums.index_add_(0, y[index], space.unit(z))

    def passing(numbers: Tensor = mine) -> Iterator[Rows]:
        return (Rows(i, space.unit(z), y[i], weight[i], leverage[i]) for i, z in blocks(embeddings, numbers))

    def examine(rows: Rows) -> Tensor:
        return torch.stack([term(rows) for term in fitted])

    in_sample = torch.zeros(count, dtype=torch.bool)
    in_sample[sample_rows(count, max(EM_CELLS // num_classes, 1024), seed)] = True
    sample = mine[in_sample[mine]]
    given = torch.bincount(y, minlength=num_classes).float()
    model = NoiseModel(given, *torch.tensor([(term.FACTOR, term.PRIOR) for term in terms()]).T)
    findings, outside = Findings(count, num_classes), torch.zeros(2, num_classes, num_classes)
    for round_ in range(ROUNDS):
        weight_sums = all_reduce(torch.zeros(num_classes).index_add_(0, y[mine], weight[mine]))
        fit = Fit(space, count, all_reduce(sums), weight_sums, passing, all_reduce)
        fitted, cosines = [term(fit) for term in terms()], prototype.Term(fit)

        # Incremental EM: many steps on the sample, with the other rows' counts from the last pass.
        evidence = torch.cat([torch.empty(len(fitted), 0, num_classes), *map(examine, passing(sample))], 1)
        if round_ == 0:
            own = [cosines(rows).gather(1, rows.labels[:, None])[:, 0] for rows in passing(sample)]
            informative = _beats_chance(torch.cat([torch.empty(0), *own]), given[y[sample]], all_reduce)
        for _ in range(EM_STEPS):
            p, q = model.posterior(evidence, y[sample])
            model.step_factors(evidence, p, q, all_reduce)
            # Until the factors are calibrated, overconfidence would be taken for label noise.
            if round_:
                model.fit_transitions(all_reduce(joint_counts(p, q, y[sample]) + outside))

        sums, outside = torch.zeros_like(sums), torch.zeros_like(outside)
        for rows in passing():
            index, labels, evidence = rows.ids, rows.labels, examine(rows)
            (p, q), support = model.posterior(evidence, labels), model.support(evidence, labels)
            if round_ == ROUNDS - 1:
                findings.add(index, labels, q, support, cosines(rows), length[index])
                continue
            # The square root keeps hard but right rows, without which a class shrinks to its core.
            weight[index] = support.maximum(q.gather(1, labels[:, None])[:, 0] ** REFIT_POWER)
            sums.index_add_(0, labels, rows.x * weight[index, None])
            rest = ~in_sample[index]
            outside += joint_counts(p[rest], q[rest], labels[rest])
    duplicate_of = find_duplicates(embeddings, space, mine, all_reduce, seed)
    return findings.finish(y, duplicate_of, informative, all_reduce)


def _beats_chance(own_cosines: Tensor, class_sizes: Tensor, all_reduce: AllReduce) -> bool:
    """Test that rows lean towards their own label's prototype; if not, any noise rate fits."""
    # A dominant class sits at the centre, where cosines say little, so its rows count for less.
    values = own_cosines * class_sizes.rsqrt()
    first, second = all_reduce(torch.stack([values.sum(), values.square().sum()]))
    # One standard error. Each pair of rows enters the sum twice, which doubles its variance.
    return bool(first > (2 * second).sqrt())
