import multiprocessing
import os
import pickle
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

from rcal_dist.data.loading.prefetch import prefetch
from rcal_dist.distributed.world import alone
from rcal_dist.errors import UserError
from rcal_dist.storage.layout import BACKBONE_FILE
from rcal_dist.storage.rows import open_rows
from tests.support.commands import succeeds, wait_until
from tests.support.images import write_class_folders

UNGUARDED_SCRIPT = """
import multiprocessing, sys
from rcal_dist.data.loading.prefetch import prefetch
from rcal_dist.config.schema import Runtime
from rcal_dist.distributed.world import join

print("began", flush=True)
with join(Runtime(device="cpu")) as world, prefetch(dict, [{}] * 9, world, 2) as batches:
    next(batches), next(batches), next(batches)
    print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
    sys.stdin.read()
"""

USERS_SCRIPT = """
import multiprocessing, signal, sys, time
import rcal_dist

print("began", flush=True)
print(rcal_dist.run(dict(setting.split("=") for setting in sys.argv[1:]))["num_samples"])
assert sys.modules["__main__"].rcal_dist is rcal_dist

del __file__  # Or multiprocessing would run this script again in its own child.
own = multiprocessing.get_context("forkserver").Process(target=time.sleep, args=[60])
own.start()
own.terminate()
own.join()
assert own.exitcode == -signal.SIGTERM
"""

SIGNALLED_SCRIPT = """
import os
from concurrent.futures import ProcessPoolExecutor
from rcal_dist.distributed import preemption
from rcal_dist.distributed.workers import worker_context

with preemption.listening(), ProcessPoolExecutor(1, worker_context()) as pool:
    worker = pool.submit(os.getpid).result()
    for number in preemption.SIGNALS:
        os.killpg(0, number)
    print(preemption.requested(), pool.submit(os.getpid).result() == worker)
"""

PACKING_SCRIPT = """
from rcal_dist.distributed.workers import worker_context

code = "import sys; print('rcal_dist.ingest.shard_writer' in sys.modules, 'torch' in sys.modules)"
worker_context().Process(target=exec, args=[code]).start()
"""


def surroundings(key):
    parent = psutil.Process().parent()
    return {"seen": torch.tensor([parent.pid, parent.num_threads(), int(os.environ["MARK"])])}


def test_workers_come_from_a_process_without_threads_and_have_the_jobs_environment(monkeypatch):
    for mark in 1, 2:
        monkeypatch.setenv("MARK", str(mark))
        with prefetch(surroundings, range(2), alone(), 1) as batches:
            parent, threads, seen = list(batches)[-1]["seen"].tolist()
        assert parent != os.getpid()
        assert (threads, seen) == (1, mark)


def rows_and_their_view(key):
    rows = torch.arange(512) + key
    return {"rows": rows, "view": torch.from_numpy(rows.numpy())}


def test_a_view_of_another_tensor_arrives_whole():
    with prefetch(rows_and_their_view, range(6), alone(), 1) as batches:
        assert [batch["view"].tolist() for batch in batches] == [list(range(k, k + 512)) for k in range(6)]


def test_workers_do_not_change_a_training_on_resident_images(tiny, tmp_path):
    write_class_folders(tmp_path / "images", (70, 60), 0)
    settings = *tiny[2:], f"data.train={tmp_path / 'images'}", "data.resident=true", "pretrain.batch_size=128"
    for workers in "01":
        succeeds("pretrain", *settings, f"data.workers={workers}", f"out={tmp_path / workers}")
    without, with_one = ((tmp_path / workers / "pretrain" / BACKBONE_FILE).read_bytes() for workers in "01")
    assert without == with_one


def test_a_script_runs_once_and_a_killed_one_leaves_no_process(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], text=True, **pipes) as script:
        assert script.stdout.readline() == "began\n"
        assert len([int(pid) for pid in script.stdout.readline().split()]) == 2
        helpers = psutil.Process(script.pid).children(recursive=True)
        script.kill()
        assert script.communicate(timeout=30) == ("", "")
    wait_until(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in helpers), 30)


def test_a_script_without_a_main_guard_packs_and_loads_with_workers(tmp_path, datasets, frozen):
    (tmp_path / "script.py").write_text(USERS_SCRIPT)
    paths = f"data.train={datasets / 'train images'}", f"data.test={datasets / 'test'}", "out=run"
    command = [sys.executable, "script.py", *frozen, *paths, "data.image_size=128", "data.workers=1"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "began\n101\n"), result.stderr


def test_workers_of_a_script_on_stdin_survive_the_signals_of_a_scheduler():
    command = [sys.executable, "-"]
    printed = subprocess.check_output(command, input=SIGNALLED_SCRIPT, text=True, start_new_session=True)
    assert printed == "True True\n"


def test_packing_workers_start_with_their_imports_done_and_without_torch():
    assert subprocess.check_output([sys.executable, "-c", PACKING_SCRIPT], text=True) == "True False\n"


def fail_at_two(key):
    if key == 2:
        raise UserError("in a worker")
    return {"key": torch.tensor(key)}


@pytest.mark.parametrize("failing", ["in a worker", "in the job"])
def test_workers_stop_at_an_error_whose_traceback_is_kept(failing):
    others = multiprocessing.active_children()
    with (
        pytest.raises(UserError, match=failing) as kept,
        prefetch(fail_at_two, range(9), alone(), 1) as batches,
    ):
        for _ in batches:
            assert len(multiprocessing.active_children()) == len(others) + 1
            if failing == "in the job":
                raise UserError(failing)
    assert kept.tb
    assert multiprocessing.active_children() == others


def test_stored_rows_reach_a_worker_as_their_path(tmp_path):
    stored = np.random.default_rng(0).random((1000, 64))
    np.save(tmp_path / "rows.npy", stored)
    rows = open_rows(tmp_path / "rows.npy")
    assert len(pickle.dumps(rows)) < 1000
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(rows)), stored)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(rows[5:9])), stored[5:9])
