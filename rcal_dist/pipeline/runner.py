"""One job on a run's folder, from the checks to the last stage."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import yaml

from rcal_dist import atomic
from rcal_dist.config import Config
from rcal_dist.config.load import CONFIG_FILE, flatten
from rcal_dist.console import say
from rcal_dist.data.dataset import Dataset
from rcal_dist.distributed import preemption
from rcal_dist.distributed.world import World, join
from rcal_dist.errors import Stopped, UserError, some_of
from rcal_dist.pipeline import checks, folders
from rcal_dist.pipeline.plan import STAGES, plan
from rcal_dist.report import write_report
from rcal_dist.stages.evaluate import stored_scores
from rcal_dist.stages.job import Job
from rcal_dist.tracking.background import tracked
from rcal_dist.tracking.metrics_log import EVENTS_FILE, MetricsLog, read_records


def run(config: Config, last: str | None = None) -> dict[str, Any]:
    """Bring the run up to date, as far as the stage `last`. Returns the test metrics, if it has got any."""
    if last == "evaluate" and not config.data.test:
        raise UserError("There is nothing to evaluate on. Add data.test=DATASET.")
    train = Dataset(config.data.train)
    test = Dataset(config.data.test) if config.data.test else None
    stopped = None
    with join(config.runtime) as world:
        checks.check_settings(config, train, test, world)
        job = Job(config, world, MetricsLog(config.out, world.is_main), train, test)
        job.initial_encoder()  # A wrong name or unfit weights must not cost an earlier result its place.
        records = plan(job, last)
        if last and last not in records:
            say(f"{last}: these settings skip it.")
            return {}
        try:
            with _claimed(config, world), _recorded(job):
                _run_stages(job, records, last)
                if last in (None, "evaluate"):
                    world.on_main(lambda: job.metrics.event(artifact=write_report(config).name))
        except Stopped as request:  # All ranks raise it together, so they can leave in order.
            stopped = request
    if stopped:
        raise stopped
    return stored_scores(job)


def _run_stages(job: Job, records: dict[str, folders.Record], last: str | None) -> None:
    out, world = job.config.out, job.world
    own = [name for name in STAGES if job.folder(name).parent == out]
    current = plan(job, "calibrate")  # Results that were asked for by name stay while they fit the settings.
    done = world.on_main(lambda: {name: folders.reconcile(out, name, current.get(name)) for name in own})
    for name, record in records.items():
        if done.get(name, True):
            say(f"{name}: up to date in {job.folder(name)}")
        else:
            if world.any(preemption.requested()):
                raise Stopped(f"{name} had not begun")
            started = time.monotonic()
            folder = world.on_main(partial(folders.workspace, out, name, record))
            STAGES[name].run(job, folder)
            world.barrier()
            job.metrics.log(name, 0, {"seconds": round(time.monotonic() - started, 2)})
            world.on_main(partial(folders.publish, out, name, record, folder))
            for artifact in STAGES[name].artifacts:
                job.metrics.event(artifact=f"{name}/{artifact}")
        if name == last:
            break


@contextmanager
def _claimed(config: Config, world: World) -> Iterator[None]:
    with ExitStack() as stack:
        if not world.on_main(lambda: stack.enter_context(atomic.locked(config.out / ".lock", wait=False))):
            raise UserError(f"Another job is running in {config.out}. Wait for it, or choose another `out`.")
        if blind := checks.ranks_without(config.out, world):
            raise UserError(
                f"Ranks {some_of(blind)} cannot see {config.out}. Put `out` on a shared file system."
            )
        yield


@contextmanager
def _recorded(job: Job) -> Iterator[None]:
    """Write down the settings, and how the job ended."""
    if not job.world.is_main:
        yield
        return
    config, journal = job.config, job.metrics
    journal.open()
    settings = config.model_dump(mode="json")
    atomic.write_text(config.out / CONFIG_FILE, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    facts = {
        "dataset_fingerprint": job.train.fingerprint,
        "ranks": job.world.size,
        "device": job.world.device.type,
    }
    attempt = 1 + sum("settings" in event for event, _ in read_records(config.out / EVENTS_FILE))
    journal.event(status="RUNNING")
    journal.event(settings=flatten(settings) | facts, attempt=attempt)
    journal.event(artifact=CONFIG_FILE)
    with tracked(config):
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except (Stopped, KeyboardInterrupt) as request:
            status = "KILLED"
            if isinstance(request, Stopped):
                preemption.acknowledge()
            raise
        finally:
            journal.event(status=status)
