"""How a frozen encoder is run: on whole pictures, in int8, and on another device."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from rcal_dist.data.transforms.central import as_floats
from rcal_dist.distributed import hardware
from rcal_dist.job.arithmetic import choose_arithmetic, is_int8
from rcal_dist.models.encoder import Encoder
from rcal_dist.models.int8 import Int8Encoder
from tests.support.commands import succeeds
from tests.support.images import COLOURS, encode, write_file
from tests.support.jobs import job_for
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


def test_one_huge_token_does_not_round_the_others_away():
    class Tokens(torch.nn.Sequential):
        def forward(self, images):
            return super().forward(images.reshape(1, -1, 96))[:, 1:].flatten(1)

    torch.manual_seed(0)
    encoder, image = Tokens(torch.nn.Linear(96, 16, bias=False)), torch.rand(1, 3, 32, 32)
    image[0, 0, 0] *= 1000
    assert torch.cosine_similarity(Int8Encoder(encoder, "tokens", 32, 1)(image), encoder(image)) > 0.99


def test_a_vit_skips_only_work_that_it_never_reads():
    encoder, images = Encoder("test_vit", 32), torch.rand(2, 3, 32, 32)
    plain = timm.create_model("test_vit", img_size=32, num_classes=0)
    plain.load_state_dict(encoder.backbone.state_dict())
    for model in plain, encoder.backbone:
        with FlopCounterMode(display=False) as counter:
            model.features = model(images)
        model.flops = counter.get_total_flops()
        model.features[:, 0].sum().backward()
    torch.testing.assert_close(encoder.backbone.features, plain.features)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (plain, encoder.backbone)))
    assert encoder.backbone.flops < plain.flops


@pytest.mark.parametrize(
    ("has", "proven", "int8"),
    [
        ("", True, True),
        ("avx512_bf16", True, True),
        ("avx512_bf16 amx_bf16", True, False),
        ("", False, False),
    ],
)
def test_int8_is_chosen_for_a_proven_model_where_it_is_faster(
    frozen, tmp_path, monkeypatch, has, proven, int8
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(has.split(), True))
    with job_for(*frozen, "runtime.precision=auto") as job:
        choose_arithmetic(job, tmp_path, harmless=proven)
    assert is_int8(tmp_path) == int8


def test_training_scoring_and_the_cache_share_their_arithmetic(frozen, datasets, tmp_path, empty_cache):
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
    # On another machine, a run goes on in its own arithmetic.
    for run, precision in ("int8", "fp32"), ("fp32", "int8"):
        shutil.rmtree(tmp_path / run / "evaluate")
        for folder in empty_cache.glob("*/*"):
            if json.loads((folder / "encoder.json").read_text())["arithmetic"] == precision:
                folder.rename(tmp_path / folder.name)
        assert (
            "101 images from the cache"
            in succeeds("evaluate", tmp_path / run, f"runtime.precision={precision}").output
        )
        for folder in tmp_path.glob("?" * 16):
            folder.rename(next(empty_cache.iterdir()) / folder.name)


def test_apples_gpu_takes_the_embedding(frozen, tmp_path, monkeypatch):
    """A stand-in: there is no Mac among the test machines."""
    moves, to = [], Encoder.to
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(hardware, "APPLES_GPU", "cpu:0")
    monkeypatch.setattr(Encoder, "to", lambda self, device: moves.append(device) or to(self, device))
    succeeds("embed", *frozen, "runtime.device=auto", f"out={tmp_path}")
    assert moves.count("cpu:0") == 1
