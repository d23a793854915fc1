import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from rcal_dist.errors import UserError
from rcal_dist.models.encoder import Encoder


def test_resnet32_has_the_published_size():
    encoder = Encoder("resnet32", 32)
    assert sum(isinstance(module, torch.nn.Conv2d) for module in encoder.modules()) == 31
    assert sum(p.numel() for p in encoder.parameters()) + 64 * 10 + 10 == 464_154


@pytest.mark.parametrize("name", ["resnet10t", "test_vit"])
def test_local_timm_weights_give_timms_features(tmp_path, name):
    peer = timm.create_model(name, **({"img_size": 32} if "vit" in name else {})).eval()
    save_file(peer.state_dict(), tmp_path / "w.safetensors")
    encoder, images = Encoder(name, 32), torch.rand(2, 3, 32, 32)
    encoder.load_backbone(tmp_path / "w.safetensors")
    mean, std = (torch.tensor(peer.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = peer.forward_head(peer.forward_features((images - mean) / std), pre_logits=True)
    torch.testing.assert_close(encoder(images), F.normalize(expected))
    with pytest.raises(UserError, match="does not fit convnet6"):
        Encoder("convnet6", 32).load_backbone(tmp_path / "w.safetensors")


def test_pickled_weights_are_refused(tmp_path):
    torch.save({}, tmp_path / "w.pth")
    with pytest.raises(UserError, match="not a safetensors file"):
        Encoder("convnet6", 32).load_backbone(tmp_path / "w.pth")
