import pytest

from rcal_dist.config import load_config
from rcal_dist.errors import UserError
from tests.support.images import write_file


def test_overrides_win_over_the_file_and_keep_their_types(tmp_path):
    file = write_file(
        tmp_path / "c.yaml", "\ufeffdata:\r\n  train: 007\r\npretrain: {lr: 1e-3, epochs: 4}\r\nseed: 1"
    )
    config = load_config(file, ["seed=2", "finetune.milestones=[3, 5]", "model.pretrained=True", "out=a=b"])
    assert (config.seed, config.pretrain.lr, config.pretrain.epochs) == (2, 0.001, 4)
    assert (config.data.train.name, config.out.name) == ("007", "a=b")
    assert config.finetune.milestones == (3, 5)
    assert config.model.pretrained is True


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("finetune: {epoch: 3}", "Unknown setting finetune.epoch. Did you mean finetune.epochs?"),
        ("data: {train: x}\nseed: many", "seed=many"),
        ("data: {train: x}\nrecipe: best", "'erm', 'rcal' or 'rcal\\+'"),
        ("seed: 1", "data.train is required"),
        ("seed: 1\nseed: 2", "'seed' appears twice"),
        ("seed: [1", "not valid YAML"),
        ("- seed", "key: value"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_config(write_file(tmp_path / "c.yaml", text))


def test_a_switch_overrides_the_recipe():
    config = load_config({"data.train": "x", "recipe": "erm", "parts": {"mixup": True}})
    assert config.uses("mixup")
    assert not config.uses("contrastive")
    assert not load_config(config, ["recipe=rcal", "pretrain.epochs=0"]).uses("contrastive")
    assert not load_config(config, ["recipe=rcal"]).uses("balanced_loss")


@pytest.mark.parametrize(
    ("preset", "setting", "sizes"),
    [
        ("cifar-cpu", "model.name=convnet6", (32, 24)),
        ("cifar-cpu", "data.image_size=32", (32, 24)),
        ("cifar-cpu", "model.name=test_vit", (32, None)),
        ("cifar-cpu", "data.image_size=64", (64, None)),
        ("quickstart", "model.name=vit_small_patch14_dinov2.lvd142m", (168, None)),
        ("quickstart", "model.name=resnet18", (0, None)),
    ],
)
def test_a_presets_sizes_belong_to_its_backbone(preset, setting, sizes):
    data = load_config(preset, ["data.train=images", setting]).data
    assert (data.image_size, data.train_size) == sizes


AUDITED = ["balanced_loss", "audit", "pseudo_labels", "prototypes"]


@pytest.mark.parametrize("epochs", [1, 1000])
@pytest.mark.parametrize(
    ("source", "settings", "parts"),
    [
        (None, [], ["contrastive", *AUDITED, "teacher"]),
        ("quickstart", [], AUDITED),
        ("quickstart", ["finetune.freeze_backbone=false"], AUDITED),
        ("quickstart", ["finetune.adapter_rank=8", "parts.teacher=true"], [*AUDITED, "teacher"]),
        ("webvision", [], ["contrastive", *AUDITED, "teacher"]),
        ("cifar10", [], ["contrastive", *AUDITED, "teacher", "strong_augmentation"]),
        ("cifar10", ["finetune.freeze_backbone=true"], ["contrastive", *AUDITED]),
        ("cifar10", ["recipe=rcal"], ["contrastive", "calibration", "beta_term", "mixup", "two_optimizers"]),
    ],
)
def test_a_preset_says_what_runs_on_any_schedule(source, settings, parts, epochs):
    assert load_config(source, ["data.train=x", f"finetune.epochs={epochs}", *settings]).parts_used == parts


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["parts.teacher=true"], "parts.teacher=true needs a backbone that trains"),
        (["parts.beta_term=true"], "needs a backbone that trains"),
        (["parts.strong_augmentation=true"], "needs a backbone that trains"),
        (["parts.contrastive=true"], "needs pretrain.epochs above 0"),
        (["parts.audit=false", "parts.pseudo_labels=true"], "needs parts.audit=true"),
        (["finetune.deepspeed_config=ds.json"], "without DeepSpeed"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load_config("quickstart", ["data.train=x", *settings])
