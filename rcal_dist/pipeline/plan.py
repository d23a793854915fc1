"""Which stages a config needs, and all that each one's result depends on."""

from rcal_dist.config import Config
from rcal_dist.data.dataset import fingerprint
from rcal_dist.errors import UserError
from rcal_dist.pipeline.record import Record, read_record
from rcal_dist.stages import audit, calibrate, embed, evaluate, finetune, lof, pretrain
from rcal_dist.stages.job import Job

STAGES = {m.STAGE.name: m.STAGE for m in (pretrain, embed, lof, audit, calibrate, finetune, evaluate)}


def stages_in_use(config: Config, last: str | None = None) -> list[str]:
    """In order. Embedding and calibration can be asked for by name under any recipe."""
    used = {name for name, stage in STAGES.items() if stage.wanted(config)} | {last} & {"embed", "calibrate"}
    for name, stage in reversed(STAGES.items()):
        used.update(stage.reads(config) if name in used else [])
    return [name for name in STAGES if name in used]


def plan(job: Job) -> dict[str, Record]:
    """A record for each stage that these settings can have. It includes the inputs of the stages read."""
    records: dict[str, Record] = {}
    for name in stages_in_use(job.config, "calibrate"):
        if name == "pretrain" and job.config.pretrain.reuse:
            records[name] = _borrowed(job)
            continue
        inputs, versions = STAGES[name].inputs(job), {name: STAGES[name].version}
        for read in map(STAGES.__getitem__, STAGES[name].reads(job.config)):
            earlier = records[read.name]
            inputs = {
                key: value for key, value in earlier.inputs.items() if key not in read.cosmetic
            } | inputs
            if not read.trains:  # Training stays when its version rises, and so does what is made from it.
                versions |= {
                    key: value for key, value in earlier.versions.items() if key not in read.cosmetic
                }
        records[name] = Record(fingerprint(inputs), inputs, versions)
    return records


def _borrowed(job: Job) -> Record:
    """Another run's pretraining is known by its fingerprint alone, whatever the settings here."""
    run, model, record = job.config.pretrain.reuse, job.config.model.name, read_record(job.folder("pretrain"))
    if record is None:
        raise UserError(f"pretrain.reuse: {run} has no finished pretraining.")
    if (pretrained := record.inputs.get("model.name") or record.inputs["model"]) != model:
        raise UserError(f"pretrain.reuse: {run} pretrained {pretrained}, but model.name is {model}.")
    return Record(record.fingerprint, {"reused pretraining": record.fingerprint}, {})
