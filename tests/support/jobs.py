"""The job that the pipeline would hand to a stage."""

import contextlib

from rcal_dist.config import load_config
from rcal_dist.data.dataset import Dataset
from rcal_dist.distributed.world import join
from rcal_dist.stages.job import Job
from rcal_dist.tracking.metrics_log import MetricsLog


@contextlib.contextmanager
def job_for(*settings):
    config = load_config(None, settings)
    with join(config.runtime) as world:
        yield Job(config, world, MetricsLog(config.out, writes=False), Dataset(config.data.train), None)
