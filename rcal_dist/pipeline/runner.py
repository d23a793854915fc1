"""One job on a run's folder, from the checks to the last stage."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from rcal_dist.config import Config
from rcal_dist.console import say
from rcal_dist.data.run_files import open_folder
from rcal_dist.distributed import preemption, process
from rcal_dist.distributed.world import join
from rcal_dist.errors import Stopped, UserError, some_of
from rcal_dist.job.job import Job
from rcal_dist.job.recipe import describe_recipe
from rcal_dist.pipeline import folders
from rcal_dist.pipeline.make_room import check_room, make_room
from rcal_dist.pipeline.outputs import update_outputs
from rcal_dist.pipeline.plan import STAGES, goals, stages_in_use
from rcal_dist.pipeline.prepare import make_datasets, with_view
from rcal_dist.pipeline.recording import Training, log_model, recorded
from rcal_dist.pipeline.status import RunStatus, StageStatus, run_status
from rcal_dist.report import write_report
from rcal_dist.storage import atomic, layout
from rcal_dist.storage.ledger import LEDGER_FILE
from rcal_dist.storage.run_folder import busy


def run(config: Config, last: str | None = None) -> dict[str, Any]:
    """Bring the run up to date, as far as the stage `last`. Returns the scores, if it has got any."""
    if last == "evaluate" and not (config.data.test or config.estimate.enabled):
        raise UserError("There is nothing to evaluate on. Add data.test=DATASET.")
    if last and last not in goals(config, last):
        say(f"{last}: these settings skip it.")
        return {}
    stopped = None
    with join(config.runtime) as world:
        config = with_view(config)
        world.on_main(lambda: open_folder(config))
        world.on_main(lambda: make_datasets(config, keep_training_set=last == "evaluate"))
        job = Job(config, world)
        training = world.on_main(lambda: _check(job, last))
        try:
            with _claimed(job), recorded(job, training):
                _run_stages(job, last)
        except Stopped as request:  # All ranks raise it together, so they can leave in order.
            stopped = request
    if stopped:
        raise stopped
    return layout.read_json(job.folder("evaluate") / layout.SCORES_FILE)


def _check(job: Job, last: str | None) -> Training:
    """Before anything moves, and only for the stages that will run."""
    status = run_status(job)
    check_room(job, status, last)
    for name in _stages(job, status, last):
        if name not in status.finished:
            STAGES[name].check(job)
    training = status.stages.get("finetune") or status.stages["head"]
    resumes = training.finished or any(stage.begun for stage in status.stages.values())
    return Training(training.record.fingerprint, bool(resumes))


def _stages(job: Job, status: RunStatus, last: str | None) -> list[str]:
    return stages_in_use(job.config, goals(job.config, last), status.finished)


def _run_stages(job: Job, last: str | None) -> None:
    config, world = job.config, job.world

    def prepare() -> RunStatus:
        status = run_status(job)  # Again, now that no other job can move things.
        check_room(job, status, last)
        make_room(job, status)
        update_outputs(job)
        return status

    say("\n".join(describe_recipe(config)))
    status = world.on_main(prepare)
    for name in _stages(job, status, last):
        if name in status.finished:
            say(_up_to_date(job, name, status.stages[name]))
        else:
            _run_stage(job, name, status.stages[name])
            world.on_main(partial(update_outputs, job))
        for artifact in STAGES[name].artifacts:
            job.metrics.artifact(f"{name}/{artifact}")
    if last in (None, "evaluate"):
        world.on_main(lambda: job.metrics.artifact(write_report(config).name))
    if config.tracking.enabled and config.tracking.log_model and "head" in goals(config, last):
        world.on_main(lambda: log_model(job))


def _up_to_date(job: Job, name: str, status: StageStatus) -> str:
    line, record = f"{name}: up to date in {job.folder(name)}", status.record
    if status.older_versions:
        made = ", ".join(
            f"version {record.versions.get(stage, 1)} of {stage}" for stage in status.older_versions
        )
        line += f". rcal {record.release} made it, with {made}. Delete it to have it made anew."
    return line


def _run_stage(job: Job, name: str, status: StageStatus) -> None:
    out, world, stage, started = job.config.out, job.world, STAGES[name], time.monotonic()
    if world.any(preemption.requested()):
        raise Stopped(f"{name} had not begun")
    folder = world.on_main(partial(folders.workspace, out, stage, status.record, status.begun))
    if not world.on_main((folder / LEDGER_FILE).exists):
        process.return_freed_memory()
        stage.run(job, folder)
    world.barrier()
    job.metrics.log(name, 0, {"seconds": round(time.monotonic() - started, 2)})
    world.on_main(partial(folders.publish, out, stage, folder))


@contextmanager
def _claimed(job: Job) -> Iterator[None]:
    out, world = job.config.out, job.world
    with ExitStack() as stack:
        if not world.on_main(lambda: stack.enter_context(atomic.locked(out / layout.LOCK_FILE, wait=False))):
            raise busy(out)
        if blind := world.ranks_without(out):
            raise UserError(f"Ranks {some_of(blind)} cannot see {out}. Put `out` on a shared file system.")
        yield
