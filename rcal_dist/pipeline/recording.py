"""What a job writes down about itself, in the run's folder and so for MLflow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rcal_dist.config import Config, load_config
from rcal_dist.config.load import read_settings, stored_settings
from rcal_dist.data.run_datasets import dataset_specs
from rcal_dist.distributed import preemption
from rcal_dist.errors import Stopped, UserError
from rcal_dist.job.job import Job
from rcal_dist.storage import layout
from rcal_dist.storage.layout import flatten
from rcal_dist.storage.ledger import ANY_CONTENT
from rcal_dist.storage.run_folder import LOGS, REMEDY, RunFolder, as_yaml
from rcal_dist.tracking.background import tracked
from rcal_dist.version import VERSION


class Training(NamedTuple):
    """Jobs that lead to the same model are one MLflow run."""

    fingerprint: str
    resumes: bool


@contextmanager
def recorded(job: Job, training: Training) -> Iterator[None]:
    """Write down the settings, and how the job ended."""
    config, world, metrics = job.config, job.world, job.metrics
    if not world.is_main:
        yield
        return
    _begin(config)
    metrics.open()
    facts = {"dataset_fingerprint": job.train.labels_digest, "ranks": world.size, "device": world.device.type}
    facts |= {"release": VERSION}
    attempt = 1 + len(layout.past_settings(config.out))
    metrics.event(training=training.fingerprint, resumes=training.resumes)
    metrics.event(status="RUNNING")
    metrics.event(settings=flatten(stored_settings(config)) | facts, attempt=attempt)
    metrics.event(resolved={"parts": " ".join(config.parts_used)})
    metrics.event(datasets=_datasets(job))
    metrics.artifact(layout.CONFIG_FILE)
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
            metrics.event(status=status)


def check_run_folder(config: Config) -> None:
    """Refuse if the job would have to replace a file that was never rcal's."""
    run, names = RunFolder(config.out), [*LOGS, layout.REPORT_FILE, layout.CURRENT_MODEL]
    if not _is_stated(config):
        names.append(layout.CONFIG_FILE)
    run.require([name for name in names if name not in run.digests()], REMEDY)


def _begin(config: Config) -> None:
    """Claim the logs and write down the settings, unless the user's own file states them already."""
    run = RunFolder(config.out)
    if not run.is_run:
        run.record(dict.fromkeys(LOGS, ANY_CONTENT))
    if not (run.is_foreign(layout.CONFIG_FILE) and _is_stated(config)):
        run.write_text(layout.CONFIG_FILE, as_yaml(stored_settings(config)))


def _is_stated(config: Config) -> bool:
    try:
        stated = load_config(read_settings(config.out / layout.CONFIG_FILE) | {"out": config.out})
    except (UserError, OSError):
        return False
    return stored_settings(stated) == stored_settings(config)


def log_model(job: Job) -> None:
    from rcal_dist.serving.export import export  # Slow to import, and seldom needed.

    list(export(job.config.out, job.config.out / layout.LOGGED_MODEL, ["mlflow"]))
    job.metrics.artifact(f"{layout.LOGGED_MODEL}/mlflow/MLmodel", place="model")


def _datasets(job: Job) -> list[dict[str, Any]]:
    opened = zip(dataset_specs(job.config), [job.train, *job.tests], strict=True)
    return [
        {
            "name": spec.name,
            "digest": dataset.labels_digest,
            "folder": str(dataset.folder),
            "context": "training" if spec.setting == "data.train" else "evaluation",
            "profile": {"images": len(dataset), "classes": len(dataset.classes)},
        }
        for spec, dataset in opened
    ]
