"""Step 2: store z⁰ = f(x) for every training image. Row i of the file belongs to id i.

`reembed` does the same with the trained backbone.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from rcal_dist.job.arithmetic import choose_arithmetic
from rcal_dist.job.backbone import check_encoder, encoder_inputs
from rcal_dist.job.embedding import VERSION, Embedder, backbone_embedder, embed
from rcal_dist.job.inference import backbone_view, view_inputs
from rcal_dist.job.job import Job
from rcal_dist.job.stage import Cost, Stage
from rcal_dist.models.classifier import Classifier
from rcal_dist.storage.layout import EMBEDDINGS_FILE, INT8_FILE, MODEL_FILE


def run(job: Job, folder: Path) -> None:
    # A backbone that trains is compared with its first embeddings, so those must be exact.
    if job.config.finetune.head_only:
        choose_arithmetic(job, folder, harmless=False)  # It costs the classifier a point or two.
    embed(job, backbone_embedder(job, folder), job.reader, folder)


def run_after_training(job: Job, folder: Path) -> None:
    encoder = Classifier.load(job.folder("finetune") / MODEL_FILE).encoder.to(job.world.device)
    encoder.bf16 = job.world.bf16
    # In float32: whitening would magnify float16's rounding, which differs with the number of ranks.
    embed(job, Embedder("reembed", encoder, backbone_view(job), np.float32), job.reader, folder)


STAGE = Stage(
    name="embed",
    version=VERSION,
    wanted=lambda config: config.audits_labels,  # The review page reads it.
    reads=lambda config: ["pretrain"] if config.uses("contrastive") else [],
    inputs=lambda job: encoder_inputs(job) | view_inputs(job),
    writes=(EMBEDDINGS_FILE, INT8_FILE),
    check=check_encoder,
    cost=lambda config, sizes: Cost(memory=sizes.backbone, disk=2 * sizes.images * sizes.dim),
    run=run,
)
AFTER_TRAINING = replace(
    STAGE,
    name="reembed",
    wanted=lambda config: False,
    reads=lambda config: ["finetune"],
    check=lambda job: job.reader.check(),
    cost=lambda config, sizes: Cost(memory=sizes.backbone, disk=4 * sizes.images * sizes.dim),
    run=run_after_training,
)
