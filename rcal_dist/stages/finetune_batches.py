"""What a fine-tuning step is given: images, targets, stored features and sampled features."""

import numpy as np
import torch

from rcal_dist.config import Config
from rcal_dist.data.loading.sampler import Sampler
from rcal_dist.data.rows import take_rows
from rcal_dist.data.transforms.views import Batch, TrainingViews
from rcal_dist.method.calibration import top_up
from rcal_dist.stages.audit import stored_audit
from rcal_dist.stages.calibrate import stored_samples
from rcal_dist.stages.embed import stored_embeddings
from rcal_dist.stages.job import Job

MIN_CROP_AREA = 0.35
SURE = 0.9


def needs_embeddings(config: Config) -> bool:
    return config.finetune.freeze_backbone or config.uses("beta_term") or config.uses("calibration")


class Targets:
    """Each image has two classes [N, 2], its label and a rival, and a mass [N, 2] on each."""

    def __init__(self, job: Job) -> None:
        labels = torch.from_numpy(job.train.labels).long()
        rival, trust, handed_over = labels, torch.ones(len(labels)), torch.zeros(len(labels))
        if job.config.uses("audit"):
            found = stored_audit(job)
            rival, trust = found.rival, found.weight
            if job.config.uses("pseudo_labels"):
                handed_over = (1 - trust) * (found.mislabelled & (found.rival_probability > SURE))
        self.classes, self.mass = torch.stack([labels, rival], 1), torch.stack([trust, handed_over], 1)
        self.counts = torch.bincount(
            self.classes.flatten(), self.mass.flatten().double(), len(job.train.classes)
        )


class Batches:
    """Read from disk by id. Random draws are made for the global batch, then sliced."""

    def __init__(self, job: Job) -> None:
        config = job.config
        self.config, self.world, self.targets = config, job.world, Targets(job)
        self.order = Sampler(job.train.column("shard"), config.finetune.batch_size, config.seed)
        self.views = None
        if not config.finetune.freeze_backbone:
            crop = config.finetune.crop
            self.views = TrainingViews(
                job.reader, config.data, config.seed, job.world.device, crop, MIN_CROP_AREA
            )
        self.embeddings = stored_embeddings(job) if needs_embeddings(config) else None
        self.samples = stored_samples(job) if config.uses("calibration") else None
        # Sampled features of each class for one real image. A balanced loss leaves no shortfall to make up.
        counts = self.targets.counts.numpy()
        balanced = config.uses("balanced_loss")
        self.sampling = (counts > 0) / np.count_nonzero(counts) if balanced else top_up(counts) / counts.sum()

    def load(self, step: int) -> Batch:
        config, world, size = self.config, self.world, self.order.batch_size
        ids = self.order.ids(step, world.rank, world.size)
        mine = slice(world.rank * len(ids), (world.rank + 1) * len(ids))
        random = np.random.default_rng([config.seed, step])
        batch = {"classes": self.targets.classes[ids], "mass": self.targets.mass[ids]}
        if self.views:
            batch |= self.views.load(ids, self.order.epoch(step))
        if self.embeddings is not None:
            batch["stored"] = take_rows(self.embeddings, ids)
        if config.uses("mixup"):
            shares = random.beta(config.finetune.mixup_alpha, config.finetune.mixup_alpha, size)
            batch["share"] = torch.from_numpy(np.maximum(shares, 1 - shares)[mine]).float()
        if self.samples is not None:
            each = len(self.samples) // len(self.sampling)
            labels = random.choice(len(self.sampling), size, p=self.sampling / self.sampling.sum())
            batch["sampled"] = take_rows(
                self.samples, (labels * each + random.integers(each, size=size))[mine]
            )
            batch["sampled_labels"] = torch.from_numpy(labels[mine])
        return batch
