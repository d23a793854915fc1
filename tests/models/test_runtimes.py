"""How a frozen encoder is run: on whole pictures, in int8, and on another device."""

import numpy as np
import pytest
import torch
from PIL import Image

from rcal_dist.data.transforms.central import as_floats
from rcal_dist.distributed import hardware
from rcal_dist.models.encoder import Encoder
from rcal_dist.models.int8 import Int8Encoder
from tests.support.commands import succeeds
from tests.support.images import COLOURS, encode, write_file
from tests.support.runs import scores


@pytest.mark.parametrize("trains", [False, True])
def test_a_subject_at_the_edge_of_a_wide_picture_is_seen(frozen, tmp_path, trains):
    for number in range(240):
        pixels, name = (
            np.random.default_rng(number).integers(256, size=(16, 48, 3), dtype=np.uint8),
            list(COLOURS)[number % 3],
        )
        pixels[:, :16] = pixels[:, :16] // 8 + COLOURS[name]
        write_file(
            tmp_path / f"{'test' if number < 60 else 'train'}/{name}/{number}.png",
            encode(Image.fromarray(pixels)),
        )
    settings = [
        *frozen,
        *(f"data.{each}={tmp_path / each}" for each in ("train", "test")),
        f"finetune.freeze_backbone={not trains}",
    ]
    for name, more in ("whole", []), ("cropped", ["data.fit=crop"]):
        succeeds("run", *settings, *more, f"out={tmp_path / name}")
    assert (
        scores(tmp_path / "whole")["balanced_top1"] > 90 > 60 > scores(tmp_path / "cropped")["balanced_top1"]
    )


def test_int8_is_close_to_fp32_and_the_same_in_any_batch():
    torch.manual_seed(0)
    encoder, images = (
        Encoder("test_vit", 32),
        as_floats(torch.randint(256, (6, 32, 32, 3), dtype=torch.uint8)),
    )
    model = Int8Encoder(encoder, encoder.name, 32, threads=1)
    found = model(images)
    assert torch.cosine_similarity(found, encoder(images)).min() > 0.99 and not found.equal(encoder(images))
    assert model(images[2:3]).equal(found[2:3])
    model.unchecked = lambda images: -encoder(images)
    with pytest.raises(ValueError, match="too inexact"):
        model(images)


def test_training_scoring_and_the_cache_share_their_arithmetic(frozen, datasets, tmp_path):
    settings = *frozen, "model.name=test_vit", f"data.test={datasets / 'test'}"
    for precision in "fp32", "bf16", "int8":
        assert (
            "from the cache"
            not in succeeds(
                "run", *settings, f"runtime.precision={precision}", f"out={tmp_path / precision}"
            ).output
        )
    assert (
        "evaluate: 101 images from the cache"
        in succeeds("run", *settings, "runtime.precision=int8", f"out={tmp_path / 'again'}").output
    )


def test_apples_gpu_takes_the_embedding(frozen, tmp_path, monkeypatch):
    """A stand-in: there is no Mac among the test machines."""
    moves, to = [], Encoder.to
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(hardware, "APPLES_GPU", "cpu:0")
    monkeypatch.setattr(Encoder, "to", lambda self, device: moves.append(device) or to(self, device))
    succeeds("embed", *frozen, "runtime.device=auto", f"out={tmp_path}")
    assert moves.count("cpu:0") == 1
