from dataclasses import replace

import numpy as np
import pytest
import torch

from rcal_dist.stages import targets
from rcal_dist.stages.audit import stored_audit
from tests.support.jobs import job_for


def flagging(job, ids, informative=True):
    """The run's audit, were it to flag only these images, and to doubt all others a little."""
    flagged = torch.zeros(len(job.train), dtype=torch.bool)
    flagged[ids] = True
    score = torch.where(flagged, 0.6, 0.2)
    return replace(
        stored_audit(job),
        mislabelled=flagged,
        outlier=torch.zeros_like(flagged),
        score=score,
        weight=1 - score,
        informative=torch.tensor(informative),
    )


def test_labels_count_as_clean_only_if_the_rare_classes_are_too(tiny, finished_run):
    with job_for(*tiny, f"out={finished_run}") as job:
        counts = job.train.class_counts
        common, rare = (np.flatnonzero(job.train.labels == k)[:2] for k in (counts.argmax(), counts.argmin()))
        assert targets.trains_on_clean_labels(job, flagging(job, common))
        assert not targets.trains_on_clean_labels(job, flagging(job, rare))
        assert not targets.trains_on_clean_labels(job, flagging(job, [], informative=False))


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("parts.teacher=false", [1, 1, 0.05, 0]), ("finetune.freeze_backbone=true", [0.8, 0.4, 0.05, 0])],
)
def test_a_trained_backbone_loses_only_the_surely_wrong_of_clean_labels(
    tiny, finished_run, monkeypatch, setting, expected
):
    with job_for(*tiny, setting, f"out={finished_run}") as job:
        ids = np.flatnonzero(job.train.labels == job.train.class_counts.argmax())[:4]
        found = flagging(job, ids[1:3])
        found.score[ids[2]], found.weight[ids[2]] = 0.95, 0.05
        monkeypatch.setattr(targets, "stored_audit", lambda job: found)
        assert targets.targets(job, held_out=ids[3:]).weights[ids, 0].tolist() == pytest.approx(expected)
