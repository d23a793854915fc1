"""Embeddings as people save and hold them. Of 150 rows, the first six have a wrong label."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import rcal_dist
from tests.support.commands import refused, succeeds
from tests.support.runs import read_rows

pytestmark = pytest.mark.usefixtures("in_tmp_path")
RANDOM, TRUTH = np.random.default_rng(0), np.arange(150) % 3
VECTORS = (RANDOM.normal(size=(3, 32))[TRUTH] + 0.6 * RANDOM.normal(size=(150, 32))).astype(np.float32)
LABELS, KEYS = (TRUTH + (np.arange(150) < 6)) % 3, [f"{n}.jpg" for n in range(150)]
WIDE = pd.DataFrame(VECTORS).add_prefix("embedding_").assign(filenames=KEYS, labels=LABELS, width=5.5)
LISTS = pd.DataFrame({"path": KEYS, "label": LABELS, "vector": VECTORS.tolist()})

WITH_LABELS = {
    "e.npz": lambda path: np.savez(path, features=VECTORS, logits=VECTORS[:, :3], labels=LABELS, keys=KEYS),
    "wide.csv": lambda path: WIDE.to_csv(path, sep=";"),
    "wide.parquet": WIDE.sort_index(axis=1).to_parquet,
    "lists.parquet": LISTS.to_parquet,
    "lists.csv": LISTS.to_csv,
}
WITHOUT = {
    "e.safetensors": lambda path: save_file({"z": torch.tensor(VECTORS).bfloat16()}, path),
    "plain.csv": lambda path: np.savetxt(path, VECTORS, delimiter=","),
    "reversed.parquet": LISTS[::-1].drop(columns="label").to_parquet,
}


@pytest.mark.parametrize("file", [*WITH_LABELS, *WITHOUT])
def test_files(file):
    (WITH_LABELS | WITHOUT)[file](file)
    LISTS[["path", "label"]].to_csv("labels.csv")
    succeeds("audit", file, *(["labels.csv"] if file in WITHOUT else []), "--out=audit")
    assert [row["key"] for row in read_rows(Path("audit/samples.csv")) if row["is_issue"] == "True"] == KEYS[
        :6
    ]
    np.testing.assert_allclose(np.load("audit/embeddings.npy"), VECTORS, atol=0.02)


@pytest.mark.parametrize(
    "held",
    [
        torch.tensor(VECTORS, requires_grad=True).bfloat16(),
        list(torch.tensor(VECTORS)),
        LISTS.vector,
        pd.DataFrame(VECTORS),
    ],
    ids=["bfloat16 with a gradient", "a list of tensors", "a column of lists", "a frame"],
)
def test_values(held):
    assert np.flatnonzero(rcal_dist.audit(held, torch.tensor(LABELS)).is_issue).tolist() == list(range(6))


def test_pickles_and_doubts_are_refused():
    torch.save(torch.tensor(VECTORS), "e.pt")
    np.savez("objects.npz", embeddings=np.array([{}]))
    np.savez("two.npz", a=VECTORS, b=VECTORS)
    np.save("e.npy", VECTORS)
    for file in "e.pt", "objects.npz":
        assert "numpy.save" in refused("audit", file, "--out=audit")
    assert "could be 'a', 'b'" in refused("audit", "two.npz", "--out=audit")
    assert "has no labels" in refused("audit", "e.npy", "--out=audit")
