import shutil

import numpy as np

import rcal_dist
from rcal_dist.job.results import stored_audit, stored_embeddings, stored_groups
from rcal_dist.review.review_data import open_run
from rcal_dist.stages.audit import audit
from rcal_dist.storage.findings_file import load_findings
from tests.pipeline.test_ranks import all_images
from tests.support.commands import refused, succeeds
from tests.support.images import write_file
from tests.support.jobs import job_for
from tests.support.runs import read_rows


def shown(run):
    return [float(row["issue_score"]) for row in read_rows(run / "audit/samples.csv")]


def test_the_tables_and_the_review_follow_the_current_model(tiny, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    first, final = (
        load_findings(run / name / "findings.safetensors")["score"] for name in ("audit", "reaudit")
    )
    assert not np.allclose(first, final, atol=1e-5)
    np.testing.assert_allclose(shown(run), final, atol=1e-6)
    np.testing.assert_array_equal(open_run(run).findings["score"], final)

    edited = (run / "audit/samples.csv").read_text() + "mine\n"
    (run / "audit/samples.csv").write_text(edited)
    succeeds("finetune", *tiny, "parts.teacher=false", f"out={run}")
    np.testing.assert_allclose(shown(run), first, atol=1e-6)
    assert (run / "previous/samples.csv").read_text() == edited

    assert "finetune: up to date" in succeeds("finetune", *tiny, f"out={run}").output
    np.testing.assert_allclose(shown(run), final, atol=1e-6)


def test_on_mocos_features_only_random_errors_are_sought(tiny, finished_run):
    with job_for(*tiny, f"out={finished_run}") as job:
        given = stored_embeddings(job), job.train.labels, len(job.train.classes), job.world
        plain, full = (audit(*given, groups=stored_groups(job), random_only=only) for only in (True, False))
        np.testing.assert_allclose(stored_audit(job).score, plain.score, rtol=1e-2)
    assert not np.allclose(plain.score, full.score, rtol=0.5, atol=0)


def test_the_second_audit_reads_the_trained_backbones_embeddings(finished_run, datasets):
    expected = rcal_dist.load_model(finished_run).encoder(all_images(datasets / "train")).detach()
    np.testing.assert_allclose(np.load(finished_run / "reembed/embeddings.npy"), expected, atol=1e-5)


def test_an_edited_table_stays_while_the_findings_do(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    write_file(run / "audit/samples.csv", "an afternoon's corrections")
    (run / "audit/summary.json").unlink()
    succeeds("run", run)
    assert (run / "audit/samples.csv").read_text() == "an afternoon's corrections"
    assert (run / "audit/summary.json").exists()


def test_a_train_size_that_the_backbone_cannot_take_is_refused(tiny, tmp_path):
    settings = *tiny, "model.name=test_vit", "data.image_size=32", "data.train_size=8", f"out={tmp_path}"
    assert "cannot take data.train_size=8" in refused("run", *settings)
