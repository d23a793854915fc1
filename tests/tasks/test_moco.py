import math

import pytest
import torch
import torch.nn.functional as F

from rcal_dist.config.schema import Pretrain
from rcal_dist.distributed.world import alone
from rcal_dist.tasks.moco import PROJECTION_DIM, KeyQueue, MoCo


@pytest.fixture
def task():
    torch.manual_seed(0)
    settings = Pretrain(temperature=0.3, key_momentum=0.9, queue_size=10)
    task = MoCo(torch.nn.Linear(5, 8), 8, settings, num_images=100, steps=100, world=alone()).eval()
    for weights in task.key.parameters():
        weights.add_(0.05 * torch.randn_like(weights))
    return task


def test_the_loss_is_equation_1_of_the_paper(task):
    """L = −log exp(q·k₊/τ) / Σ exp(q·kᵢ/τ), over the queue as it was, less the image's own older keys."""
    task.queue.push(F.normalize(torch.randn(6, PROJECTION_DIM)), torch.arange(6))
    queue = list(zip(task.queue.ids.tolist(), task.queue.keys.clone(), strict=True))
    ids, first, second, shuffle = (
        [4, 5, 6, 7],
        torch.randn(4, 5),
        torch.randn(4, 5),
        torch.tensor([2, 0, 3, 1]),
    )

    expected = 0
    for image, q, k in zip(ids, F.normalize(task.query(first)), F.normalize(task.key(second)), strict=True):
        others = sum(torch.exp(q @ key / 0.3) for owner, key in queue if owner != image)
        expected -= torch.log(torch.exp(q @ k / 0.3) / (torch.exp(q @ k / 0.3) + others)) / 4

    batch = {"ids": torch.tensor(ids), "query": first, "key": second[shuffle], "unshuffle": shuffle.argsort()}
    loss, weights = task.loss(batch)["loss"], task.query[0].weight
    assert math.isclose(loss.item(), expected.item(), rel_tol=1e-5)
    torch.testing.assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights))
    torch.testing.assert_close(task.queue.keys[6:], F.normalize(task.key(second)))


def test_the_key_encoder_is_a_moving_average(task):
    expected = 0.9 * task.key[0].weight + 0.1 * task.query[0].weight
    with torch.no_grad():
        task.after_step()
    torch.testing.assert_close(task.key[0].weight, expected)


def test_the_queue_holds_the_newest_keys_for_any_batch_size():
    queue, pushed = KeyQueue(10), 0
    for size in 4, 4, 3, 12:
        ids = torch.arange(pushed, pushed + size)
        queue.push(ids[:, None].float().expand(-1, PROJECTION_DIM), ids)
        pushed += size
        assert set(queue.ids.tolist()) - {-1} == set(range(max(pushed - 10, 0), pushed))
    assert queue.keys[:, 0].tolist() == queue.ids.tolist()
