"""What is skipped, redone, kept and refused."""

import shutil

import pytest

import rcal_dist
from rcal_dist.config.presets import PRESETS
from tests.support import layouts
from tests.support.commands import refused, succeeds
from tests.support.images import write_class_folders, write_file
from tests.support.runs import logged, model_bytes, scores

STAGES = ("pretrain", "embed", "calibrate", "finetune", "head", "evaluate")


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def redone(*arguments):
    output = succeeds("run", *arguments).output
    return [stage for stage in STAGES if f"{stage}: up to date" not in output]


def test_a_change_redoes_only_what_depends_on_it(paper_run, tiny, tmp_path):
    run = shutil.copytree(paper_run, tmp_path / "run")
    settings = *tiny, "recipe=rcal", f"out={run}"
    original = model_bytes(run)
    assert redone(run / "config.yaml", f"out={run}") == []
    assert redone(*settings, "data.workers=1", "checkpoint.every_steps=3", "finetune.zero_stage=1") == []
    assert redone(*settings, "calibrate.gamma=0.5") == ["calibrate", "finetune", "head", "evaluate"]
    assert model_bytes(run) != original
    assert redone(*settings) == ["calibrate", "evaluate"], "the first fine-tuning was kept"
    assert model_bytes(run) == original


def test_new_labels_keep_pretraining_and_embeddings(paper_run, datasets, tmp_path):
    run = shutil.copytree(paper_run, tmp_path / "run")
    succeeds("derive", datasets / "train", tmp_path / "noisy", "--noise=0.2")
    assert redone(run, f"data.train={tmp_path / 'noisy'}") == ["calibrate", "finetune", "head", "evaluate"]


def test_runs_share_one_pretraining(finished_run, tiny, tmp_path):
    succeeds("run", *tiny, f"pretrain.reuse={finished_run}", f"out={tmp_path}")
    assert not logged(tmp_path, "pretrain")
    assert model_bytes(tmp_path) == model_bytes(finished_run)


def test_stage_commands_add_up_to_a_run(finished_run, tiny, tmp_path):
    commands = "pretrain", "embed", "calibrate", "finetune", "evaluate"
    for flag, command in zip(["--local_rank=0", "--local-rank=0"] * 3, commands, strict=False):
        stage = "head" if command == "finetune" else command
        succeeds(flag, command, *tiny, f"out={tmp_path}")
        assert [name for name in STAGES if (tmp_path / name).exists()][-1] == stage
    assert model_bytes(tmp_path) == model_bytes(finished_run)


def test_stages_that_a_recipe_skips_can_be_asked_for(tiny, tmp_path):
    settings = *tiny, "recipe=erm", f"out={tmp_path}"
    assert "skip it" in succeeds("pretrain", *settings).output
    succeeds("calibrate", *settings)
    succeeds("finetune", *settings)
    assert (tmp_path / "calibrate/samples.npy").exists()


def test_the_python_api_returns_the_metrics(run, tiny):
    assert rcal_dist.run(dict(setting.split("=") for setting in tiny) | {"out": run}) == scores(run)


def test_without_a_test_set_or_held_out_images_there_is_no_score(run, tiny):
    output = succeeds("run", *tiny, "data.test=", f"out={run}").output
    assert "finetune: up to date" in output and "no score" in output and "held out no images" in output
    assert "no score" in succeeds("run", run, "estimate.enabled=false").output
    assert not (run / "evaluate").exists()


def test_test_classes_are_matched_by_name(run, tiny, datasets, tmp_path):
    whole = scores(run)["per_class"]
    names = write_file(tmp_path / "classes.txt", "red\nblue\ngreen")
    succeeds("pack", datasets / "test images", tmp_path / "test", "--classes", names, "--drop-unlisted")
    succeeds("run", *tiny, f"out={run}", f"data.test={tmp_path / 'test'}")
    assert scores(run)["per_class"] == whole | {"grey": whole["grey"] | {"test_samples": 0, "top1": None}}
    assert scores(run)["balanced_top1"] == pytest.approx(
        sum(whole[c]["top1"] for c in ("red", "blue", "green")) / 3
    )


def test_a_finished_run_is_scored_on_more_test_sets(run, datasets):
    first = scores(run)
    output = succeeds("evaluate", run, f"data.extra_tests=[{datasets / 'train'}, {datasets / 'test'}]").output
    assert "finetune: up to date" in output
    extra = scores(run)["extra_tests"]
    assert scores(run) == first | {"extra_tests": {"train": extra["train"], "test": first}}
    assert extra["train"]["per_class"]["red"]["test_samples"] == 60
    assert logged(run, "evaluate/train", "top1") == {0: extra["train"]["top1"]}


def test_an_outdated_audit_is_kept_with_its_edits(run):
    write_file(run / "audit/samples.csv", "an afternoon's corrections")
    succeeds("embed", run, "seed=5")
    assert next(run.glob("previous/audit-*/samples.csv")).read_text() == "an afternoon's corrections"


def test_test_images_in_the_training_set_are_counted(run, tiny, tmp_path):
    succeeds("pack", write_class_folders(tmp_path / "images", (2, 1)), tmp_path / "test")
    output = succeeds("run", *tiny, f"out={run}", f"data.test={tmp_path / 'test'}").output
    assert "3 of the 3 test images are also in the training set" in output


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("finetune.epoch=1", "Did you mean finetune.epochs?"),
        ("data.test=absent", "absent does not exist"),
        ("model.weights=absent", "absent does not exist"),
        ("model.name=resnet-18", "Did you mean resnet18?"),
        ("finetune.batch_size=512", "more than the 101 training images"),
        ("finetune.accumulation=5", "Use a multiple of 5"),
        ("pretrain.reuse=absent", "no finished pretraining"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tiny, tmp_path, setting, message):
    assert message in refused("run", *tiny, setting, f"out={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


PRESET_SOURCES = {
    "cifar10": (lambda root: layouts.cifar(root, 10), []),
    "cifar-cpu": (lambda root: layouts.cifar(root, 10), []),
    "cifar100": (lambda root: layouts.cifar(root, 100), []),
    "webvision": (layouts.webvision, []),
    "webvision50": (layouts.webvision, ["--subset=50"]),
    "clothing1m": (layouts.clothing1m, []),
    "quickstart": (layouts.clothing1m, []),
    "best": (layouts.clothing1m, []),
}


@pytest.mark.parametrize("preset", sorted({path.stem for path in PRESETS.glob("*.yaml")} - {"demo"}))
def test_presets_train_on_a_miniature_of_their_layout(tmp_path, preset, text_model):
    write, options = PRESET_SOURCES[preset]
    root = write(tmp_path / "root")
    for split in "train", "test":
        succeeds("pack", root, tmp_path / split, f"--split={split}", *options)
    settings = [f"data.{split}={tmp_path / split}" for split in ("train", "test")]
    settings += [
        "finetune.epochs=2",
        "finetune.batch_size=8",
        "tracking.enabled=false",
        "model.pretrained=false",
        text_model,
    ]
    if preset not in ("quickstart", "best"):
        settings += ["pretrain.epochs=1", "pretrain.batch_size=8", "calibrate.samples_per_class=8"]
    if not preset.startswith("cifar"):
        settings += [f"data.image_size={75 if preset == 'webvision50' else 40}"]
    succeeds("run", preset, *settings, f"out={tmp_path / 'run'}")
    assert scores(tmp_path / "run")["num_samples"] >= 4
    assert logged(tmp_path / "run", "head" if preset in ("quickstart", "best") else "finetune")
    shutil.rmtree(tmp_path / "run")


def test_a_dry_run_writes_nothing_and_predicts_the_run(finished_run, tiny, tmp_path):
    printed = succeeds("run", "--dry-run", "--ranks=2", *tiny, f"out={tmp_path / 'run'}").stdout
    rows = {words[0]: words[1:] for words in map(str.split, printed.splitlines())}
    assert not (tmp_path / "run").exists()
    for stage in "pretrain", "finetune":
        assert int(rows[stage][0]) == max(logged(finished_run, stage))
    assert float(rows["embed"][3]) == round((finished_run / "embed/embeddings.npy").stat().st_size / 1e6, 1)
    assert "does not divide among 5 ranks" in refused("run", "--dry-run", "--ranks=5", *tiny)


def test_a_dry_run_leaves_out_the_held_out_images(tiny):
    def steps(*settings):
        printed = succeeds("run", "--dry-run", *tiny, "finetune.batch_size=2", *settings).stdout
        return next(int(line.split()[1]) for line in printed.splitlines() if line.startswith("finetune"))

    assert steps("data.test=", "estimate.held_out=0.5") == pytest.approx(steps() / 2, rel=0.03)
