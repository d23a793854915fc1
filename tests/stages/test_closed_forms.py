import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from rcal_dist.models.classifier import Classifier
from rcal_dist.stages.audit import stored_audit
from rcal_dist.stages.closed_forms import add_closed_forms
from rcal_dist.stages.embed import stored_embeddings
from rcal_dist.stages.held_out import NO_IDS
from rcal_dist.stages.targets import lenient_targets
from tests.support.jobs import job_for


def test_prototypes_keep_doubted_images_but_not_the_surely_wrong_or_the_held_out(tiny, finished_run):
    with job_for(*tiny, f"out={finished_run}") as job:
        found, held_out = stored_audit(job), np.array([3])
        found = replace(found, score=torch.zeros(len(job.train)))
        found.score[1:3] = torch.tensor([0.75, 1])
        assert lenient_targets(job, found, held_out).weights[:4, 0].tolist() == [1, 0.5, 0, 0]

        trained = Classifier.load(finished_run / "model/model.safetensors")

        def head_with_row_moved(row):
            model, features = copy.deepcopy(trained), np.array(stored_embeddings(job))
            features[row] *= -1
            add_closed_forms(job, model, features, found, held_out)
            return model.head.weight

        unmoved = head_with_row_moved([])
        assert [torch.equal(head_with_row_moved(row), unmoved) for row in (1, 2, 3)] == [False, True, True]


@pytest.mark.parametrize(("flagged", "epochs", "kept"), [(False, 3, 0.5), (False, 100, 1), (True, 100, 0.5)])
def test_a_head_trained_long_on_clean_labels_is_left_as_it_is(tiny, finished_run, flagged, epochs, kept):
    with job_for(*tiny, f"finetune.epochs={epochs}", f"out={finished_run}") as job:
        flags = torch.full([len(job.train)], flagged)
        found = replace(stored_audit(job), mislabelled=flags, outlier=flags, informative=torch.tensor(True))
        model = Classifier.load(finished_run / "model/model.safetensors")

        def head_from(value):
            model.head.weight.data.fill_(value)
            add_closed_forms(job, model, stored_embeddings(job), found, NO_IDS)
            return model.head.weight.mean().item()

        assert head_from(1) - head_from(0) == pytest.approx(kept, abs=0.01)
