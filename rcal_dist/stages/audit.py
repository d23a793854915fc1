"""Find the wrong labels and the images of no class. Ranks split the rows.

`reaudit` does the same on the trained features, and revises the first findings by it.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rcal_dist.console import warn
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.decisions.verdicts import DROPPED
from rcal_dist.data.loading.reader import open_reader
from rcal_dist.distributed.world import World
from rcal_dist.errors import UserError
from rcal_dist.ingest.corrections import first_labels, rows_in, uncorrected
from rcal_dist.job.dropped import with_dropped
from rcal_dist.job.embedding import backbone_embedder, text_embedder
from rcal_dist.job.job import Job
from rcal_dist.job.neighbors import clues_of, group_rows
from rcal_dist.job.quality import measure
from rcal_dist.job.results import stored_audit, stored_embeddings, stored_groups, stored_names, stored_quality
from rcal_dist.job.stage import Cost, Inputs, Stage, names_stages
from rcal_dist.job.targets import check_targets
from rcal_dist.method import audit as method
from rcal_dist.method.audit.findings import as_junk
from rcal_dist.method.groups.grouping import Groups
from rcal_dist.storage.findings_file import save_findings
from rcal_dist.storage.layout import AUDIT_TABLES, FINDINGS_FILE, FIRST_FINDINGS_FILE, SCRATCH

BYTES_A_ROW, TABLE_BYTES_A_ROW = 300, 150


def run(job: Job, folder: Path) -> None:
    embeddings, names = stored_embeddings(job), stored_names(job, job.world.device)
    audited, scratch = uncorrected(job.unreviewed), folder / SCRATCH
    groups, blank = stored_groups(job), stored_quality(job).marks("blank")
    if len(audited) > len(job.train):
        embeddings = with_dropped(job, audited, embeddings, backbone_embedder(job), scratch / "embed")
        if names:
            images = with_dropped(job, audited, names.images, text_embedder(job), scratch / "text")
            names = replace(names, images=images)
        quality = measure(job, open_reader(audited, job.config.data), scratch / "quality")
        groups = group_rows(embeddings, clues_of(audited, audited.labels, quality), scratch, job.world)[0]
        blank = quality.marks("blank")
    job.free_image_text()
    # MoCo's features confuse classes that training can tell apart, but only if it keeps their labels.
    random_only = job.config.uses("contrastive") and not job.config.has_given_weights
    first, found = _examine(job, audited, embeddings, names, groups, blank, random_only)
    _save(job, found, folder / FINDINGS_FILE)
    if job.train is not job.unreviewed:  # For the review page, where a decision may be undone.
        ids = torch.from_numpy(rows_in(audited, job.unreviewed))
        _save(job, first.of_rows(ids), folder / FIRST_FINDINGS_FILE)


def run_after_training(job: Job, folder: Path) -> None:
    found = stored_audit(job)
    if found.informative:  # Otherwise the trained features could only repeat the labels.
        names = stored_names(job, job.world.device)
        features, blank = stored_embeddings(job, "reembed"), stored_quality(job).marks("blank")
        _, second = _examine(job, job.train, features, names, stored_groups(job), blank)
        labels, verified = (torch.tensor(job.train.column(name)) for name in ("label", "verified"))
        found = method.revise(found, second, labels.long(), verified)
    _save(job, found, folder / FINDINGS_FILE)


def _save(job: Job, found: method.Audit, path: Path) -> None:
    job.world.on_main(lambda: save_findings(path, vars(found)))


def _examine(
    job: Job,
    audited: Dataset,
    embeddings: NDArray[Any],
    names: method.Names | None,
    groups: Groups,
    blank: NDArray[np.bool_],
    random_only: bool = False,
) -> tuple[method.Audit, method.Audit]:
    """The findings for `audited`, whose ids the features have, and those for the training set."""
    train, kept = job.train, rows_in(audited, job.train)
    # People correct the plainest errors, and without those the audit would take the rest for right labels.
    first, trusted = audited.labels.copy(), audited.column("verified").copy()
    first[kept], trusted[kept] = first_labels(uncorrected(job.unreviewed), train)
    before = found = audit(
        embeddings,
        first,
        len(train.classes),
        job.world,
        job.config.seed,
        trusted,
        names,
        groups,
        blank,
        audited.column("agreement"),
        random_only,
    )
    after, decided = np.full(len(first), DROPPED), np.ones(len(first), bool)
    after[kept], decided[kept] = train.labels, train.column("verified") & ~trusted[kept]
    if len(ids := np.flatnonzero(decided)):
        found = method.apply_decisions(
            found, *(torch.from_numpy(x).long() for x in (ids, first[ids], after[ids]))
        )
    return before, found.of_rows(torch.from_numpy(kept))


def audit(
    embeddings: NDArray[Any],
    labels: NDArray[np.integer],
    num_classes: int,
    world: World,
    seed: int = 0,
    verified: NDArray[np.bool_] | None = None,
    names: method.Names | None = None,
    groups: Groups | None = None,
    junk: NDArray[np.bool_] | None = None,
    agreement: NDArray[np.integer] | None = None,
    random_only: bool = False,
) -> method.Audit:
    """`junk` marks the rows that are known to be of no class. They have no part in the fit."""
    none, upload = np.zeros(len(labels), bool), partial(torch.tensor, device=world.device)
    verified = none if verified is None else verified
    junk = none if junk is None or (junk | (labels < 0)).all() else junk & ~verified
    found = method.audit(
        embeddings,
        upload(np.where(junk, -1, labels)).long(),
        upload(verified),
        num_classes,
        world.own_rows,
        world.stoppable_sum("the audit"),
        seed,
        names=names,
        repeats=groups and method.Repeats(upload(groups.group), upload(groups.duplicate_of)),
        agreement=None if agreement is None else upload(agreement).long(),
        random_only=random_only,
    )
    found = as_junk(found, torch.from_numpy(np.flatnonzero(junk)), torch.tensor(labels[junk]).long())
    if not found.informative:
        warn("The embeddings do not predict the labels, so the audit flags nothing. Use a stronger backbone.")
    return found


def _inputs(job: Job) -> Inputs:
    inputs = job.config.select("seed") | {"labels": job.train.labels_digest}
    if (whole := uncorrected(job.unreviewed)) is not job.train:
        inputs["first labels"] = whole.labels_digest
    return inputs


def _check(job: Job) -> None:
    check_targets(job)
    if len(job.train.classes) > method.MAX_CLASSES:
        raise UserError(
            f"The audit takes at most {method.MAX_CLASSES:,} classes, not {len(job.train.classes):,}."
        )


STAGE = Stage(
    name="audit",
    version=8,
    wanted=lambda config: config.audits_labels,
    reads=lambda config: ["embed", "quality", "neighbors", *names_stages(config)],
    inputs=_inputs,
    writes=(FINDINGS_FILE, FIRST_FINDINGS_FILE),
    artifacts=AUDIT_TABLES,
    kept=True,
    check=_check,
    cost=lambda config, sizes: Cost(
        BYTES_A_ROW * sizes.images + 32 * len(sizes.class_counts) * sizes.dim,
        TABLE_BYTES_A_ROW * sizes.images,
    ),
    run=run,
)
AFTER_TRAINING = replace(
    STAGE,
    name="reaudit",
    wanted=lambda config: config.uses("teacher"),
    reads=lambda config: ["audit", "reembed", "quality", "neighbors", *names_stages(config)],
    artifacts=(),
    run=run_after_training,
)
