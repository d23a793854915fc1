"""The class names' logits as a linear function of the backbone's features, to add to the trained head.

It is learnt from all images, whatever their labels, and the model then needs no image-text model.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit import Names
from rcal_dist.method.audit.class_means import ClassMeans
from rcal_dist.method.audit.names import midpoints
from rcal_dist.method.audit.space import SAMPLE_ROWS, Embeddings, blocks, read, sample_rows

WEIGHT = 1.5
RARE_ROWS = 2.0  # A class with no image trusts its name this many times more than a large one, in addition.
RIDGE = 0.01  # In mean eigenvalues.


def name_classifier(
    features: Embeddings, ids: Tensor, classes: ClassMeans, names: Names, understood: Tensor
) -> tuple[Tensor, Tensor]:
    """The matrix [K, D] and bias [K], by ridge regression on the rows `ids`."""
    dim, sizes = features.shape[1] + 1, classes.weight_sums
    gram, products = torch.zeros(dim, dim).double(), torch.zeros(dim, len(sizes)).double()
    for some, z in blocks(features, ids[sample_rows(len(ids), SAMPLE_ROWS, seed=0)]):
        x, logits = F.pad(F.normalize(z), (0, 1), value=1).double(), names.logits(read(names.images, some))
        gram.addmm_(x.T, x)
        products.addmm_(x.T, (logits - logits.mean(1, keepdim=True)).double())
    variance = gram.trace() - gram[-1].square().sum() / gram[-1, -1]
    gram.diagonal()[:-1] += RIDGE * variance / dim + 1e-9
    solution = torch.linalg.solve(gram, products).float()
    matrix, bias = solution[:-1].T, solution[-1]
    bias = bias - midpoints(lambda means: means @ matrix.T + bias, classes.means, sizes)
    weight = WEIGHT * understood * (1 + RARE_ROWS / (1 + sizes))
    return weight[:, None] * matrix, weight * bias
