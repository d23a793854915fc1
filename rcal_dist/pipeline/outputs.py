"""What a run shows at fixed places, whichever stages made it: the model, and the audit's tables."""

import filecmp
import shutil

from rcal_dist.console import say
from rcal_dist.data.audit_summary import counts_in_words, looks_in_words, names_in_words
from rcal_dist.job.job import Job
from rcal_dist.job.results import stored_audit, stored_lof
from rcal_dist.pipeline import audit_tables
from rcal_dist.storage import atomic
from rcal_dist.storage.layout import (
    AUDIT_TABLES,
    CURRENT_MODEL,
    FINDINGS_FILE,
    LOF_FILE,
    MODEL_FILE,
    QUALITY_FILE,
    SUMMARY_FILE,
    flatten,
    latest_audit,
    read_json,
)
from rcal_dist.storage.ledger import OwnedFolder, file_digest, fingerprint
from rcal_dist.storage.quality_file import Quality
from rcal_dist.storage.run_folder import RunFolder

NAMING = "mostly_wrong", "overlapping"  # These parts of the audit's summary hold class names, and no metric.


def update_outputs(job: Job) -> None:
    """It can be called at any time, and does nothing if they are up to date."""
    _show_model(job)
    _show_audit(job)


def _show_model(job: Job) -> None:
    run, source = RunFolder(job.config.out), job.folder("head") / MODEL_FILE
    if (
        source.is_file()
        and (run.path / CURRENT_MODEL).is_file()
        and filecmp.cmp(source, run.path / CURRENT_MODEL)
    ):
        return
    run.keep_edited([CURRENT_MODEL])
    run.remove([CURRENT_MODEL])
    if source.exists():
        with run.writing(CURRENT_MODEL) as temporary:
            shutil.copy2(source, temporary)


def _show_audit(job: Job) -> None:
    train, stage, files = job.train, latest_audit(job.config.out), OwnedFolder(job.folder("audit"))
    if not (stage and (lof := job.folder("lof") / LOF_FILE).exists()):
        return
    sources = job.folder(stage) / FINDINGS_FILE, lof, train.folder / "index.parquet"
    revision = fingerprint([train.classes, *map(file_digest, sources)])
    if read_json(files.path / SUMMARY_FILE).get("revision") == revision:
        return
    found, run = stored_audit(job, stage), RunFolder(job.config.out)
    quality = Quality.load(measured) if (measured := job.folder("quality") / QUALITY_FILE).exists() else None
    samples = audit_tables.Samples(
        train.table(["key"])["key"], train.labels, train.column("verified"), stored_lof(job), quality
    )
    with files.scratch() as scratch:
        summary = audit_tables.write_tables(scratch, found, samples, train.classes)
        summary |= audit_tables.score_against_truth(found, train.labels, train.column("truth"))
        run.update_from(scratch, files)
        # Last, since it tells that the others are done.
        atomic.write_json(scratch / SUMMARY_FILE, summary | {"revision": revision})
        run.update_from(scratch, files)
    numbers = {name: value for name, value in flatten(summary).items() if name.split(".")[0] not in NAMING}
    job.metrics.log("audit", int(stage == "reaudit"), numbers)
    for table in AUDIT_TABLES:
        job.metrics.artifact(f"audit/{table}")
    say(f"{'audit, after training' if stage == 'reaudit' else 'audit'}: {counts_in_words(summary)}")
    for line in filter(None, [looks_in_words(summary), names_in_words(summary)]):
        say(f"  {line}")
