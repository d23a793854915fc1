import pandas as pd
import pytest

from benchmarks import cifar_grid, gpu, runs, sets, suite
from tests.support import layouts
from tests.support.commands import succeeds
from tests.support.images import COLOURS, picture, write_file

RANDOM_BACKBONE = ["model.name=convnet6", "model.pretrained=false", "data.image_size=16", "data.workers=0"]
RANDOM_BACKBONE += [
    "finetune.epochs=4",
    "finetune.batch_size=16",
    "runtime.precision=fp32",
    "text.enabled=false",
]


@pytest.fixture
def commands(monkeypatch):
    """The commands that a benchmark has given. They run in this process, which saves their start-up."""
    given = []

    def rcal(*arguments):
        given.append(arguments[0])
        succeeds(*arguments)

    monkeypatch.setattr(runs, "rcal", rcal)
    return given


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """An empty rcal on PYTHONPATH, with its presets behind a link."""
    package = write_file(tmp_path / "checkout/rcal_dist/__init__.py", "").parent
    (package / "presets").symlink_to(write_file(tmp_path / "checkout/configs/a.yaml", "seed: 0").parent)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    runs.package_folder.cache_clear()
    yield package
    runs.package_folder.cache_clear()


def write_colours(folder):
    """Of 100 training images, 8 red ones are labelled green and 4 are unscored. So 8 of 96 are wrong.

    Of 30 test images, 3 red ones are called blue. So a perfect model scores (1 + 1 + 10/13) / 3.
    """
    train = [("red", "red", "red")] * 30 + [("red", "green", "red")] * 8 + [("blue", "blue", "?")] * 4
    train += [("green", "green", "green")] * 34 + [("blue", "blue", "blue")] * 24
    test = [(name, name, name) for name in ["red"] * 7 + ["green", "blue"] * 10]
    test += [("red", "blue", "blue")] * 3
    for seed, (split, rows) in enumerate([("train", train), ("test", test)]):
        table = pd.DataFrame(rows, columns=["colour", "label", "clean"])
        table["path"] = [f"{split}/{number}.png" for number in table.index]
        for number, row in table.iterrows():
            write_file(folder / row.path, picture([seed, number], COLOURS[row.colour]))
        table.to_csv(folder / f"{split}.csv", index=False)


def test_the_suite_on_a_miniature_and_what_it_runs_again(tmp_path, commands, checkout):
    write_colours(tmp_path / "faces")
    work = tmp_path / "work"
    figures = suite.measure(tmp_path, work, "faces", RANDOM_BACKBONE)
    assert figures["true noise"] == 8 / 96
    for name in "rcal", "cleanlab", "probe":
        assert figures[f"{name} accuracy"] == pytest.approx(100 * (2 + 10 / 13) / 3)
    for name in "rcal", "cleanlab":
        assert figures[f"{name} ap"] == figures[f"{name} precision"] == 1
    assert figures["rcal f1"] == 1
    assert figures["rcal noise"] == pytest.approx(0.08, abs=0.02)
    assert figures["estimate"] > 97
    assert [list(pd.read_csv(table)) for table in work.glob("tables/*")] == [["path", "label"]] * 2
    assert commands == ["run", "evaluate", "embed"]

    commands.clear()
    assert suite.measure(tmp_path, work, "faces", RANDOM_BACKBONE) == figures
    assert not commands
    assert "rcal ap" not in suite.measure(tmp_path, work, "faces", [*RANDOM_BACKBONE, "recipe=erm"])
    write_file(checkout / "new.py", "")
    assert suite.measure(tmp_path, work, "faces", RANDOM_BACKBONE) == figures
    assert commands == ["run", "evaluate"] * 2  # The embeddings are the same, so the peers' results are kept.


def test_the_figures_match_those_worked_out_by_hand(capsys):
    train = pd.DataFrame({"label": list("aaaaaa"), "clean": ["?", "b", "a", "", "b", "a"]})
    result = {
        "score": [0.99, 0.9, 0.8, 0.4, 0.3, 0.1],
        "flagged": [True, True, True, False, False, False],
        "noise_rate": 0.5,
        "estimate": {"balanced_top1": 70, "low": 65, "high": 75},
    }
    tested, untested = (suite.judge(train, {"rcal": result | more}) for more in ({"accuracy": 80}, {}))
    expected = {"true noise": 3 / 5, "rcal noise": 0.5, "rcal noise error": 0.1, "rcal flagged": 2 / 5}
    expected |= {"rcal ap": (1 + 2 / 3 + 3 / 4) / 3, "rcal precision": 1 / 2, "rcal recall": 1 / 3}
    expected |= {"rcal calibration": (abs(0.9 + 0.8 - 1) + 0.6 + 0.7 + 0.1) / 5}
    expected |= {"rcal f1": 0.4, "estimate": 70, "low": 65, "high": 75, "width": 10}
    assert untested == pytest.approx(expected)
    assert tested == pytest.approx(
        expected | {"rcal accuracy": 80, "estimate error": 10, "interval holds": 0}
    )

    held = suite.judge(train, {"rcal": result | {"accuracy": 72}})
    suite.print_tables(pd.DataFrame([tested, untested, held]))
    assert "| **Mean** |  |  | 76.0 |  |  |  | 10.0 | 6.0 | 50% |" in capsys.readouterr().out


def test_a_small_part_keeps_the_long_tail_and_every_class():
    rows = pd.DataFrame({"clean": ["a"] * 800 + ["b"] * 600 + ["c"] * 8})
    assert sets.small_train(rows).clean.value_counts().to_dict() == {"a": 200, "b": 150, "c": 5}
    assert sets.small_test(rows[:1400]).clean.value_counts().to_dict() == {"a": 500, "b": 500}


def test_pythonpath_chooses_the_checkout_and_its_presets_count_as_code(checkout, tmp_path):
    assert runs.package_folder() == checkout
    before = runs.code_folder(tmp_path)
    write_file(checkout / "__pycache__/a.pyc", "")
    assert runs.code_folder(tmp_path) == before
    write_file(checkout / "presets/a.yaml", "seed: 1")
    assert runs.code_folder(tmp_path) != before


def test_a_cell_of_the_cifar_grid_runs_and_resumes(tmp_path, monkeypatch, commands):
    layouts.cifar(tmp_path / "data", 10)
    settings = ["pretrain.epochs=1", "pretrain.batch_size=8", "finetune.epochs=1", "finetune.batch_size=8"]
    settings += ["calibrate.samples_per_class=8"]
    monkeypatch.setattr(cifar_grid, "PUBLISHED", {("cifar10", 2): cifar_grid.PUBLISHED["cifar10", 10]})
    first, again = (
        next(cifar_grid.rows(tmp_path / "data", tmp_path / "work", settings, seeds=1)) for _ in "12"
    )
    assert first == again
    assert commands.count("run") == 3


def test_a_gpu_check_that_fails_or_hangs_keeps_its_rows():
    def running(code, seconds):
        return gpu.results(seconds, ["timeit", "-n1", "-r1", f"print('== a: 1'); {code}"])

    assert running("1 / 0", 60) == ["a: 1", "FAILED with exit code 1"]
    assert running("import time; time.sleep(99)", 2) == ["a: 1", "FAILED to end in 2 s"]
