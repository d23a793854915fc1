import torch
import torch.nn.functional as F

from rcal_dist.method import moco, probe


def test_queue_holds_the_newest_keys_for_any_batch_size():
    queue, pushed = moco.KeyQueue(10, dim=1), 0
    for size in 4, 4, 3, 12:
        ids = torch.arange(pushed, pushed + size)
        queue.push(ids[:, None].float(), ids)
        pushed += size
        assert set(queue.ids.tolist()) - {-1} == set(range(max(pushed - 10, 0), pushed))
    assert queue.keys[:, 0].tolist() == queue.ids.tolist()


def test_loss_is_cross_entropy_over_other_images_keys():
    torch.manual_seed(0)
    queue = moco.KeyQueue(65536, dim=8)
    for _ in range(3):
        queue.push(F.normalize(torch.randn(100, 8)), torch.arange(100))
    queries, keys, ids = F.normalize(torch.randn(4, 8)), F.normalize(torch.randn(4, 8)), torch.arange(4)
    queue.keys[queue.ids == 0] = queries[0]

    expected = [
        F.cross_entropy(torch.cat([key[None], queue.keys[queue.ids != own]]) @ query / 0.05, torch.tensor(0))
        for query, key, own in zip(queries, keys, ids, strict=True)
    ]
    torch.testing.assert_close(moco.info_nce(queries, keys, ids, queue, 0.05), torch.stack(expected).mean())


def test_momentum_update():
    key, query = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    expected = 0.999 * key.weight + 0.001 * query.weight
    moco.momentum_update(key, query, 0.999)
    torch.testing.assert_close(key.weight, expected)


def test_probe_tells_clusters_from_collapse():
    torch.manual_seed(0)
    labels = torch.arange(200) % 4
    clustered = F.normalize(torch.eye(4)[labels] + 0.05 * torch.randn(200, 4))
    assert probe.knn_agreement(clustered, labels) == 100
    assert probe.knn_agreement(F.normalize(torch.randn(200, 4)), labels) < 40
    assert probe.spread(F.normalize(torch.ones(200, 4))) < probe.COLLAPSED_SPREAD < probe.spread(clustered)
