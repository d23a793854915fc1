import contextlib
import copy
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rcal_dist
from rcal_dist.job.backbone import pretrained_encoder
from rcal_dist.models.classifier import Classifier
from rcal_dist.tasks.supervision import mixup
from tests.support.commands import Ranks, command_line, refused, succeeds
from tests.support.images import write_file
from tests.support.jobs import batch_of, finetuning, job_for
from tests.support.runs import assert_close_weights, logged, scores


def deepspeed_equals_plain_torch(*settings):
    with job_for(
        *settings,
        "recipe=rcal",
        "finetune.beta=0.3",
        "finetune.weight_decay=0",
        "finetune.head_weight_decay=0",
        "finetune.head_lr=0.01",
        "finetune.backbone_lr=0.01",
        "finetune.sampled_lr=0.01",
    ) as job:
        for zero_stage in 0, 1, 2:
            job.config = job.config.model_copy(
                update={"finetune": job.config.finetune.model_copy(update={"zero_stage": zero_stage})}
            )
            model = Classifier(pretrained_encoder(job), job.train.classes, 1).train()
            training = finetuning(job, model)
            plain = copy.deepcopy(training.loader.task)
            optimizer = torch.optim.SGD(plain.parameters(), 0.01, momentum=0.9)
            engine = training.make_engine()
            engine.set_lr(1)
            assert engine.wrapped.zero_optimization_stage() == zero_stage
            batches_without_tail = 0
            for step in range(4):
                batch = batch_of(training, step)
                batches_without_tail += job.train.classes.index("grey") not in job.train.labels[batch["ids"]]
                engine.step(batch)
                plain.loss(batch)["loss"].backward()
                job.world.all_reduce_mean([p.grad for p in plain.parameters()])
                optimizer.step()
                optimizer.zero_grad()
            assert job.world.any(batches_without_tail > 0)
            torch.testing.assert_close(
                list(engine.task.parameters()), list(plain.parameters()), atol=2e-4, rtol=0
            )
            everyones = job.world.all_gather(
                torch.cat([p.detach().flatten() for p in model.parameters()])[None]
            )
            assert (everyones == everyones[0]).all()
            engine.close()


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_zero_stage_makes_the_updates_of_plain_torch(tiny, paper_run, ranks):
    Ranks(ranks, deepspeed_equals_plain_torch, *tiny, f"out={paper_run}").succeed()


def test_the_papers_recipe_takes_the_steps_of_two_plain_optimizers(tiny, paper_run):
    rates = "finetune.head_lr=0.1", "finetune.backbone_lr=0.01", "finetune.sampled_lr=0.03"
    decays = "finetune.weight_decay=0", "finetune.head_weight_decay=0"
    with job_for(*tiny, "recipe=rcal", *rates, *decays, "finetune.zero_stage=2", f"out={paper_run}") as job:
        model = Classifier(pretrained_encoder(job), job.train.classes, 1).train()
        plain, training = copy.deepcopy(model), finetuning(job, model)
        groups = [{"params": plain.encoder.parameters()}, {"params": plain.head.parameters()}]
        first, second = (
            torch.optim.SGD(each, 0.03, momentum=0.9) for each in (groups, plain.head.parameters())
        )
        with contextlib.closing(training.make_engine()) as engine:
            for step, fraction in enumerate([1, 1, 0.1, 0.01]):
                engine.set_lr(fraction)
                engine.step(batch := batch_of(training, step))
                for group, peak in zip(first.param_groups, (0.01, 0.1), strict=True):
                    group["lr"] = fraction * peak
                labels = torch.eye(4)[job.train.labels[batch["ids"]]]
                features = plain.encoder(mixup(batch["images"], batch))
                drift = (features - F.normalize(mixup(batch["z0"], batch))).square().sum(1).mean()
                of_images = F.cross_entropy(plain.head(features), mixup(labels, batch)) + 0.5 * drift
                of_samples = F.cross_entropy(plain.head(batch["z"]), batch["z_labels"])
                owned = [(first, list(plain.parameters())), (second, list(plain.head.parameters()))]
                gradients = (
                    torch.autograd.grad(of_images, owned[0][1]),
                    torch.autograd.grad(of_samples, owned[1][1]),
                )
                for (optimizer, parameters), own in zip(owned, gradients, strict=True):
                    for parameter, gradient in zip(parameters, own, strict=True):
                        parameter.grad = gradient
                    optimizer.step()
        training.loader.task.steps_short = 0
        training.loader.task.after_training()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=2e-4, rtol=0)


def test_after_a_short_schedule_the_head_is_still_balanced_last(tiny, paper_run):
    with job_for(*tiny, "recipe=rcal", f"out={paper_run}") as job:
        model = Classifier(pretrained_encoder(job), job.train.classes, 1)
        z = torch.from_numpy(np.load(paper_run / "calibrate/samples.npy")).float()
        model.head.standardise(z)
        model.head.bias.data[0] = 5  # As the long tail leaves it.
        finetuning(job, model).loader.task.after_training()
    assert model.head(z).softmax(1).mean(0).tolist() == pytest.approx([0.25] * 4, abs=0.02)


def test_beta_is_at_the_scale_of_raw_features(tiny, paper_run, datasets):
    with job_for(*tiny, "recipe=rcal", f"out={paper_run}") as job:
        images = rcal_dist.load_model(paper_run).preprocess(sorted((datasets / "train images").rglob("*.*")))
        encoder = pretrained_encoder(job).eval()
        raw = encoder.backbone((images - encoder.mean) / encoder.std).square().sum(1).mean().item()
    names = "loss", "cross_entropy", "sampled_cross_entropy", "drift"
    loss, of_images, of_samples, drift = (logged(paper_run, "finetune", name)[1] for name in names)
    assert (loss - of_images - of_samples) / drift == pytest.approx(0.5 * raw, rel=0.01)


@pytest.mark.parametrize("zero_stage", [0, 2])
def test_accumulation_keeps_the_update(tiny, tmp_path, zero_stage):
    settings = (
        *tiny,
        "pretrain.epochs=0",
        "model.name=test_vit",
        "parts.mixup=true",
        "finetune.epochs=1",
        "finetune.backbone_lr=1e-3",
    )
    succeeds("finetune", *settings, f"out={tmp_path / 'whole'}")
    split = "finetune.accumulation=3", f"finetune.zero_stage={zero_stage}"
    succeeds("finetune", *settings, *split, f"out={tmp_path / 'split'}")
    assert_close_weights(tmp_path / "whole", tmp_path / "split", 1e-4)


def test_mixup_pairs_the_same_images_when_a_ranks_slice_is_odd(tiny, tmp_path):
    settings = (
        *tiny,
        "pretrain.epochs=0",
        "model.name=test_vit",
        "parts.mixup=true",
        "finetune.epochs=1",
        "finetune.batch_size=12",
    )
    succeeds("finetune", *settings, "finetune.backbone_lr=1e-3", f"out={tmp_path / 'one'}")
    Ranks(
        4, command_line, "finetune", *settings, "finetune.backbone_lr=1e-3", f"out={tmp_path / 'four'}"
    ).succeed()
    assert logged(tmp_path / "four", "finetune") == pytest.approx(
        logged(tmp_path / "one", "finetune"), abs=1e-3
    )
    assert_close_weights(tmp_path / "one", tmp_path / "four", 1e-4)


def test_a_users_deepspeed_file_is_merged(tiny, tmp_path):
    def with_file(content):
        file = write_file(tmp_path / "ds.json", json.dumps(content))
        return "run", *tiny, "recipe=erm", f"finetune.deepspeed_config={file}", f"out={tmp_path / 'run'}"

    assert "finetune.batch_size" in refused(*with_file({"train_batch_size": 4}))
    assert "runtime.precision" in refused(*with_file({"bfloat16": {"enabled": True}}))
    assert "stages 0 to 2" in refused(*with_file({"zero_optimization": {"stage": 3}}))
    assert "no_such_key" in refused(*with_file({"zero_optimization": {"no_such_key": 1}}))
    succeeds(
        *with_file({"gradient_clipping": 1e-9, "zero_optimization": {"stage": 1}, "train_batch_size": "auto"})
    )
    assert logged(tmp_path / "run", "finetune")[24] == pytest.approx(math.log(4), abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "terms", "folders"),
    [
        (["recipe=erm"], set(), set()),
        (["recipe=rcal+"], set(), {"pretrain", "embed"}),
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
    trainer = "finetune" if (tmp_path / "finetune").exists() else "head"
    assert {term for term in ("drift", "sampled_cross_entropy") if logged(tmp_path, trainer, term)} == terms
    assert {stage for stage in ("pretrain", "embed", "calibrate") if (tmp_path / stage).exists()} == folders
    assert scores(tmp_path)["balanced_top1"] > 50
