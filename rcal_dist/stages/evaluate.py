"""Score the saved model on the test sets, each image once. Without one, estimate its score."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from rcal_dist.config import Config
from rcal_dist.console import warn
from rcal_dist.data.dataset import content_hash
from rcal_dist.data.loading.reader import open_reader
from rcal_dist.errors import UserError
from rcal_dist.evaluation import test_set
from rcal_dist.evaluation.estimate import Scored, estimate
from rcal_dist.evaluation.overlap import find_leak
from rcal_dist.ingest.corrections import shown_in_check
from rcal_dist.ingest.inspect import count_shared
from rcal_dist.job.arithmetic import is_int8
from rcal_dist.job.embedding import Embedder, embed
from rcal_dist.job.held_out import LEAST_HELD_OUT, stored_held_out, usable_folds
from rcal_dist.job.inference import backbone_view, gathered_outputs
from rcal_dist.job.job import Job
from rcal_dist.job.stage import Cost, Inputs, Stage, names_stages
from rcal_dist.models.classifier import Classifier
from rcal_dist.stages import head
from rcal_dist.storage import atomic
from rcal_dist.storage.layout import FOLD_LOGITS_FILE, MODEL_FILE, PREDICTIONS_FILE, SCORES_FILE, SCRATCH
from rcal_dist.storage.tensor_file import load_tensors


def run(job: Job, folder: Path) -> None:
    if job.test:
        _score_test_sets(job, folder)
    elif len(job.train.labelled) < LEAST_HELD_OUT:
        job.world.on_main(lambda: _write_no_score("There are too few images with a label", folder))
    elif job.config.finetune.head_only:
        job.world.on_main(lambda: _cross_validate(job.alone(), folder))
    else:
        _score_held_out(job, folder)


def _model(job: Job) -> Classifier:
    """With the arithmetic that embedded the training set."""
    model = Classifier.load(job.folder("head") / MODEL_FILE).to(job.world.device)
    model.encoder.bf16 = job.world.bf16
    return model


def _score_test_sets(job: Job, folder: Path) -> None:
    model, shared = _model(job), job.config.finetune.head_only and not job.config.pretrains_itself
    int8 = job.config.finetune.head_only and is_int8(job.folder("embed"))
    embedder = Embedder("evaluate", model.encoder, backbone_view(job), np.float32, shared, int8)
    readers = [open_reader(test, job.config.data) for test in job.tests]
    features = [
        embed(job, embedder, reader, folder / SCRATCH / str(number)) for number, reader in enumerate(readers)
    ]
    leaks = [
        find_leak(job, reader, rows, folder / SCRATCH / f"leak-{number}")
        for number, (reader, rows) in enumerate(zip(readers, features, strict=True))
    ]

    def write() -> None:
        (result, predictions), *extra = (
            test_set.score(job, model.head.cpu(), *each)
            for each in zip(job.tests, features, leaks, strict=True)
        )
        _log(job, "evaluate", result)
        for name, (scores, _) in zip(job.extra_tests, extra, strict=True):
            result.setdefault("extra_tests", {})[name] = scores
            _log(job, "evaluate/" + re.sub(r"[^\w-]", "_", name), scores)  # MLflow refuses most punctuation.
        predictions.save(folder / PREDICTIONS_FILE)
        atomic.write_json(folder / SCORES_FILE, result)

    job.world.on_main(write)


def _log(job: Job, title: str, scores: dict[str, Any]) -> None:
    numbers = {name: value for name, value in scores.items() if isinstance(value, int | float)}
    job.metrics.log(title, 0, numbers)


def _score_held_out(job: Job, folder: Path) -> None:
    ids = stored_held_out(job.folder("finetune"))
    if len(ids) < LEAST_HELD_OUT:
        job.world.on_main(lambda: _write_no_score("Training held out no images", folder))
        return
    logits = gathered_outputs(job, _model(job), ids, len(job.train.classes))
    job.world.on_main(lambda: _write_estimate(job, Scored(ids, logits, 0), folder))


def _cross_validate(job: Job, folder: Path) -> None:
    if not (chosen := usable_folds(job)):
        _write_no_score("There are too few distinct images", folder)
        return
    ids, path = np.concatenate(chosen), job.folder("head") / FOLD_LOGITS_FILE
    stored = load_tensors(path)[0] if path.exists() else {}  # The head may be older than the groups.
    logits = (
        stored["logits"]
        if np.array_equal(stored.get("ids", []), ids)
        else head.cross_validate(job, chosen, folder)
    )
    _write_estimate(job, Scored(ids, logits, len(ids) / len(chosen) / len(job.train.labelled)), folder)


def _write_estimate(job: Job, scored: Scored, folder: Path) -> None:
    result, predictions = estimate(job, scored)
    if predictions:
        job.metrics.log(
            "estimate", 0, {key: result["estimate"][key] for key in ("balanced_top1", "low", "high")}
        )
        predictions.save(folder / PREDICTIONS_FILE)
    atomic.write_json(folder / SCORES_FILE, result)


def _write_no_score(why: str, folder: Path) -> None:
    atomic.write_json(folder / SCORES_FILE, {"caveats": [f"{why} to estimate a score from."]})


def _inputs(job: Job) -> Inputs:
    extra = {name: test.labels_digest for name, test in job.extra_tests.items()}
    if extra and not job.test:
        raise UserError("data.extra_tests come beside a first test set. Give one of them as data.test.")
    if len(extra) < len(job.config.data.extra_tests):
        raise UserError("data.extra_tests are reported under their folders' names, which must differ.")
    sample = {"random check": content_hash(shown_in_check(job.train).seen.tobytes())}
    own = {} if job.test else job.config.select("estimate.verified_at_random") | sample
    return {"test": job.test and job.test.labels_digest, "extra_tests": extra} | own


def _reads(config: Config) -> list[str]:
    if config.data.test:
        return ["quality", config.final_features, "head"]
    audits = ["audit", *names_stages(config)] if config.audits_labels else []
    return ["neighbors", *audits, *head.STAGE.reads(config), "head"]


def _check(job: Job) -> None:
    for test in job.tests:
        test_set.labels_by_name(test, job.train.classes)
        open_reader(test, job.config.data).check()
        if shared := count_shared(job.train, test):
            warn(f"{test.folder}: {shared:,} of the {len(test):,} test images are also in the training set.")
        for caveat in test_set.caveats(job.train, test):
            warn(f"{test.folder}: {caveat}")


STAGE = Stage(
    name="evaluate",
    version=6,
    wanted=lambda config: bool(config.data.test or config.data.extra_tests or config.estimate.enabled),
    reads=_reads,
    inputs=_inputs,
    writes=(SCORES_FILE, PREDICTIONS_FILE),
    artifacts=(SCORES_FILE,),
    check=_check,
    cost=lambda config, sizes: Cost(memory=sizes.backbone + 4 * len(sizes.class_counts) * sizes.dim, disk=0),
    run=run,
)
