"""The public functions. Each imports what it needs when called, so that the package imports at once."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Mapping

    import numpy as np
    import pandas as pd
    from numpy.typing import ArrayLike, NDArray

    from rcal_dist.report.notebook import Pictures
    from rcal_dist.serving.model import Model


def run(config: Mapping[str, Any] | str | Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Do what `rcal run` does, with its progress, and return what `evaluate/metrics.json` holds.

    `config` is a preset such as "quickstart", a YAML file, a run's folder, or a mapping of settings.
    `overrides` change it. Mappings are nested, or have dotted keys.
    A mistake in the settings or the data raises `ValueError`.
    """
    from rcal_dist.config import load_config
    from rcal_dist.pipeline import runner

    return runner.run(load_config(config, overrides or {}))


def findings(run: str | Path) -> pd.DataFrame:
    """A run's `samples.csv`, with the likeliest errors first."""
    from rcal_dist.report.notebook import read_findings

    return read_findings(Path(run))


def show(run: str | Path, rows: pd.DataFrame | None = None) -> Pictures:
    """The pictures of some rows of `findings(run)`, for a notebook. By default, of the first 40."""
    from rcal_dist.report.notebook import pictures

    return pictures(Path(run), findings(run).head(40) if rows is None else rows)


def audit(embeddings: ArrayLike, labels: ArrayLike, verified: ArrayLike | None = None) -> pd.DataFrame:
    """Find the wrong labels among N, from embeddings [N, D] of any scale: an array, a memory map or a tensor.

    A label that is None, NaN, "" or −1 gets a suggestion. `verified` [N] marks labels known to be right.
    Returns the columns of `samples.csv`, with a row for each sample in input order.
    `attrs["classes"]` holds the rows of `classes.csv`.
    """
    import numpy as np

    from rcal_dist.ingest.embeddings import as_array
    from rcal_dist.pipeline.standalone_audit import audit_arrays

    given = as_array(labels)
    if given.dtype.kind == "U":  # NumPy would have made a NaN among names into "nan".
        given = np.asarray(labels, object)
    trusted = np.zeros(given.shape, bool) if verified is None else as_array(verified)
    samples, classes = audit_arrays(as_array(embeddings), given, trusted)
    frame = samples.to_pandas()
    frame.attrs["classes"] = classes.to_pylist()
    return frame


def load_model(path: str | Path) -> Model:
    """The classifier of a run's folder, an export's folder or a model's file: a torch module, on the CPU.

    `model.predict(images)` takes paths, bytes, open files, PIL images, arrays or tensors, and returns what
    `rcal predict` writes.
    `model(model.preprocess(images))` gives the logits, in the order of `model.classes`.
    """
    from rcal_dist.serving.model import Model

    return Model.open(Path(path))


def lof_scores(embeddings: ArrayLike, neighbors: int = 20, exact: bool = False) -> NDArray[np.float64]:
    """The Local Outlier Factor of each row of [N, D], as one class: Euclidean, on the vectors as given.

    About 1 is ordinary, and higher is more isolated. Large sets are searched approximately unless `exact`.
    """
    import numpy as np
    import torch

    from rcal_dist.ingest.embeddings import as_array
    from rcal_dist.method.lof import local_outlier_factor

    vectors = as_array(embeddings)
    if vectors.ndim != 2 or neighbors < 1:
        raise ValueError(
            f"Expected [N, D] embeddings and neighbors ≥ 1, not {vectors.shape} and {neighbors}."
        )
    vectors = vectors.astype(np.promote_types(vectors.dtype, np.float32), copy=False)
    gpu = torch.cuda.current_device() if torch.cuda.is_available() else None
    return local_outlier_factor(vectors, neighbors, exact, gpu)
