"""The job that the pipeline would hand to a stage."""

import contextlib

from rcal_dist.config import load_config
from rcal_dist.distributed.world import join
from rcal_dist.stages.job import Job


@contextlib.contextmanager
def job_for(*settings):
    config = load_config(None, settings)
    with join(config.runtime) as world:
        yield Job(config, world, logs=False)


def batch_of(training, step):
    return training.loader.finish(training.loader.load(step), step)
