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


def test_cifar_cpu_leaves_an_older_run_its_schedule_and_another_model_its_size(tmp_path):
    def schedule(*more):
        config = load_config("cifar-cpu", ["data.train=images", f"out={tmp_path}", *more])
        return config.data.train_size, config.pretrain.epochs, config.finetune.epochs

    assert schedule() == (24, 80, 36)
    assert schedule("model.name=test_vit") == schedule("data.image_size=64") == (None, 80, 36)
    write_file(tmp_path / "tracking/events.jsonl", '{"settings": {"model.name": "convnet6"}}\n')
    assert schedule() == (None, 55, 10)
