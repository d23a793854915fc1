from benchmarks import cifar_grid, gpu
from tests.support import layouts


def test_a_cell_of_the_cifar_grid_runs_and_resumes(tmp_path, monkeypatch):
    layouts.cifar(tmp_path / "data", 10)
    settings = ["pretrain.epochs=1", "pretrain.batch_size=8", "finetune.epochs=1", "finetune.batch_size=8"]
    settings += ["calibrate.samples_per_class=8"]
    monkeypatch.setattr(cifar_grid, "PUBLISHED", {("cifar10", 2): cifar_grid.PUBLISHED["cifar10", 10]})
    first, again = (
        next(cifar_grid.rows(tmp_path / "data", tmp_path / "work", settings, seeds=1)) for _ in "12"
    )
    assert first == again
    assert len(list((tmp_path / "work/results").iterdir())) == 3


def test_a_gpu_check_that_fails_or_hangs_keeps_its_rows():
    def running(code, seconds):
        return gpu.results(seconds, ["timeit", "-n1", "-r1", f"print('== a: 1'); {code}"])

    assert running("1 / 0", 60) == ["a: 1", "FAILED with exit code 1"]
    assert running("import time; time.sleep(99)", 2) == ["a: 1", "FAILED to end in 2 s"]
