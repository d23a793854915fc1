import torch
import torch.nn.functional as F

from rcal_dist.method import probe


def test_probe_tells_clusters_from_collapse():
    torch.manual_seed(0)
    labels = torch.arange(200) % 4
    clustered = F.normalize(torch.eye(4)[labels] + 0.05 * torch.randn(200, 4))
    assert probe.knn_agreement(clustered, labels) == 100
    assert probe.knn_agreement(F.normalize(torch.randn(200, 4)), labels) < 40
    assert probe.spread(F.normalize(torch.ones(200, 4))) < probe.COLLAPSED_SPREAD < probe.spread(clustered)
