import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F

from rcal_dist.models.classifier import Classifier
from rcal_dist.stages import finetune
from tests.support.commands import ERM, Ranks, refused, succeeds
from tests.support.images import write_file
from tests.support.jobs import job_for
from tests.support.runs import assert_close_weights, logged, scores


def plain_loss(model, images, batch, sampled_weight):
    """The paper's objective, written out."""
    share = batch["share"][:, None]

    def mix(rows):
        flat = rows.flatten(1)
        return (share * flat + (1 - share) * flat.view(-1, 2, flat.shape[1]).flip(1).flatten(0, 1)).view(
            rows.shape
        )

    features = model.encoder(mix(images))
    real = (
        -(mix(F.one_hot(batch["classes"][:, 0], 4).float()) * model.head(features).log_softmax(1))
        .sum(1)
        .mean()
    )
    anchor = ((features - F.normalize(mix(batch["stored"]))) ** 2).sum(1).mean()
    return (
        real
        + 0.3 * anchor
        + sampled_weight * F.cross_entropy(model.head(batch["sampled"]), batch["sampled_labels"])
    )


def deepspeed_equals_plain_torch(*settings):
    with job_for(
        *settings,
        "recipe=rcal",
        "finetune.beta=0.3",
        "finetune.weight_decay=0",
        "finetune.head_weight_decay=0",
        "finetune.head_lr=0.01",
        "finetune.backbone_lr=0.01",
    ) as job:
        for zero_stage in 0, 1, 2:
            job.config = job.config.model_copy(
                update={"finetune": job.config.finetune.model_copy(update={"zero_stage": zero_stage})}
            )
            model = Classifier(job.pretrained_encoder(), job.train.classes, 1).train()
            plain = copy.deepcopy(model)
            optimizer = torch.optim.SGD(plain.parameters(), 0.01, momentum=0.9)
            training = finetune.training(job, model)
            engine, views = training.make_engine(), training.task.views
            assert engine.wrapped.zero_optimization_stage() == zero_stage
            batches_without_tail = 0
            for step in range(4):
                batch = training.load(step)
                batches_without_tail += job.train.classes.index("grey") not in batch["classes"]
                engine.step(batch, step, 1)
                plain_loss(plain, views.finish(views.select(batch)), batch, (4 * 66 - 101) / 101).backward()
                job.world.all_reduce_mean([p.grad for p in plain.parameters()])
                optimizer.step()
                optimizer.zero_grad()
            assert job.world.any(batches_without_tail > 0)
            torch.testing.assert_close(list(model.parameters()), list(plain.parameters()), atol=2e-4, rtol=0)
            everyones = job.world.all_gather(
                torch.cat([p.detach().flatten() for p in model.parameters()])[None]
            )
            assert (everyones == everyones[0]).all()
            engine.close()


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_zero_stage_makes_the_updates_of_plain_torch(tiny, finished_run, ranks):
    Ranks(ranks, deepspeed_equals_plain_torch, *tiny, f"out={finished_run}").succeed()


@pytest.mark.parametrize("zero_stage", [0, 2])
def test_accumulation_keeps_the_update(tiny, tmp_path, zero_stage):
    settings = (
        *tiny,
        "pretrain.epochs=0",
        "model.name=test_vit",
        "finetune.epochs=1",
        "finetune.backbone_lr=1e-3",
    )
    succeeds("finetune", *settings, f"out={tmp_path / 'whole'}")
    split = "finetune.accumulation=3", f"finetune.zero_stage={zero_stage}"
    succeeds("finetune", *settings, *split, f"out={tmp_path / 'split'}")
    assert_close_weights(tmp_path / "whole", tmp_path / "split", 1e-4)


def test_a_users_deepspeed_file_is_merged(tiny, tmp_path):
    def with_file(content):
        file = write_file(tmp_path / "ds.json", json.dumps(content))
        return "run", *tiny, *ERM, f"finetune.deepspeed_config={file}", f"out={tmp_path / 'run'}"

    assert "finetune.batch_size" in refused(*with_file({"train_batch_size": 4}))
    assert "stages 0 to 2" in refused(*with_file({"zero_optimization": {"stage": 3}}))
    assert "no_such_key" in refused(*with_file({"zero_optimization": {"no_such_key": 1}}))
    succeeds(
        *with_file({"gradient_clipping": 1e-9, "zero_optimization": {"stage": 1}, "train_batch_size": "auto"})
    )
    assert logged(tmp_path / "run", "finetune")[24] == pytest.approx(math.log(4), abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "terms", "folders"),
    [
        (ERM, set(), set()),
        (["recipe=rcal+", *ERM[1:]], set(), {"pretrain", "embed"}),
        (["recipe=rcal"], {"drift", "sampled_cross_entropy"}, {"pretrain", "embed", "calibrate"}),
        (["recipe=rcal", "parts.calibration=false", "pretrain.epochs=0"], {"drift"}, {"embed"}),
        (
            ["recipe=rcal", "finetune.freeze_backbone=true"],
            {"sampled_cross_entropy"},
            {"pretrain", "embed", "calibrate"},
        ),
    ],
)
def test_recipes_and_switches(tiny, tmp_path, settings, terms, folders):
    succeeds("run", *tiny, *settings, f"out={tmp_path}")
    assert {
        term for term in ("drift", "sampled_cross_entropy") if logged(tmp_path, "finetune", term)
    } == terms
    assert {stage for stage in ("pretrain", "embed", "calibrate") if (tmp_path / stage).exists()} == folders
    assert scores(tmp_path)["balanced_top1"] > 50
