"""Which stages a config needs, and all that each one's result depends on."""

from collections.abc import Container, Iterable

from rcal_dist.config import Config
from rcal_dist.errors import UserError
from rcal_dist.job.job import Job
from rcal_dist.pipeline.record import Record, read_record
from rcal_dist.stages import (
    audit,
    calibrate,
    embed,
    evaluate,
    finetune,
    head,
    lof,
    neighbors,
    phrases,
    pretrain,
    quality,
    text,
)
from rcal_dist.storage.layout import BACKBONE_FILE
from rcal_dist.storage.ledger import fingerprint
from rcal_dist.storage.tensor_file import load_tensors

STAGES = {
    stage.name: stage
    for stage in (
        pretrain.STAGE,
        text.STAGE,
        phrases.STAGE,
        embed.STAGE,
        quality.STAGE,
        neighbors.STAGE,
        lof.STAGE,
        audit.STAGE,
        calibrate.STAGE,
        finetune.STAGE,
        embed.AFTER_TRAINING,
        audit.AFTER_TRAINING,
        head.STAGE,
        evaluate.STAGE,
    )
}
ON_REQUEST = "embed", "calibrate"  # Their commands work under any recipe.


def goals(config: Config, last: str | None = None) -> list[str]:
    """The stages, up to `last`, that run even if no other reads them."""
    names = list(STAGES)[: list(STAGES).index(last) + 1] if last else STAGES
    return [name for name in names if STAGES[name].wanted(config) or (name == last and name in ON_REQUEST)]


def stages_in_use(config: Config, wanted: Iterable[str], finished: Container[str] = ()) -> list[str]:
    """The wanted stages, and those that an unfinished one reads, in order."""
    used = set(wanted)
    for name, stage in reversed(STAGES.items()):
        if name in used and name not in finished:
            used.update(stage.reads(config))
    return [name for name in STAGES if name in used]


def plan(job: Job) -> dict[str, Record]:
    """A record for each stage that these settings can have. It includes the inputs of the stages read."""
    records: dict[str, Record] = {}
    for name in stages_in_use(job.config, [*goals(job.config), *ON_REQUEST]):
        if name == "pretrain" and job.config.pretrain.reuse:
            records[name] = _borrowed(job)
            continue
        inputs, versions = STAGES[name].inputs(job), {name: STAGES[name].version}
        for read in STAGES[name].reads(job.config):
            inputs = records[read].inputs | inputs
            if not STAGES[read].trains:  # Training stays when its version rises, and so does what reads it.
                versions |= records[read].versions
        records[name] = Record(fingerprint(inputs), inputs, versions)
    return records


def _borrowed(job: Job) -> Record:
    """Another run's pretraining is known by its fingerprint alone, whatever the settings here."""
    run, model, record = job.config.pretrain.reuse, job.config.model.name, read_record(job.folder("pretrain"))
    if record is None:
        raise UserError(f"pretrain.reuse: {run} has no finished pretraining.")
    if (pretrained := load_tensors(job.folder("pretrain") / BACKBONE_FILE)[1]["backbone"]) != model:
        raise UserError(f"pretrain.reuse: {run} pretrained {pretrained}, but model.name is {model}.")
    return Record(record.fingerprint, {"reused pretraining": record.fingerprint}, {})
