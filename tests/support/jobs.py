"""The job that the pipeline would hand to a stage."""

import contextlib

from rcal_dist.config import load_config
from rcal_dist.data.dataset import Dataset
from rcal_dist.runtime.journal import Journal
from rcal_dist.runtime.world import join
from rcal_dist.stages.job import Job


@contextlib.contextmanager
def job_for(*settings):
    config = load_config(None, settings)
    with join(config.runtime) as world:
        yield Job(config, world, Journal(config.out, writes=False), Dataset(config.data.train), None)
