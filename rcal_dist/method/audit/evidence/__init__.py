"""What the other rows say about a row's class. Each file here is one term, a class named `Term`.

`Term(fit)(rows)` gives logits [B, K] that do not depend on a row's own label. `Term.FACTOR` is a first
guess at their factor in the sum of all terms. EM fits it under a prior whose mean and deviation are `PRIOR`.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from rcal_dist.method.audit.space import AllReduce, Space


class Rows(NamedTuple):
    ids: Tensor  # [B]
    z: Tensor  # [B, D] As given.
    x: Tensor  # [B, d] Centred, whitened and of unit length.
    labels: Tensor  # [B]
    weight: Tensor  # [B] The trust in each label, as it was when the terms were fitted.
    leverage: Tensor  # [B] In ridge regression.


class Fit(NamedTuple):
    space: Space
    num_rows: int
    sums: Tensor  # [K, d] Of weight · x under each label, over all ranks.
    weight_sums: Tensor  # [K]
    rows: Callable[[], Iterator[Rows]]  # Another pass over this rank's rows, for a term that needs more.
    all_reduce: AllReduce
    last_round: bool


def terms() -> list[Any]:
    return [
        importlib.import_module(f"{__name__}.{file.name}").Term for file in pkgutil.iter_modules(__path__)
    ]
