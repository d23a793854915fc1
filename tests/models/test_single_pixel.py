import copy

import pytest
import timm
import torch

from rcal_dist.models.single_pixel import skip_padding_taps


@pytest.mark.parametrize("name", ["resnet18", "resnext26ts", "mobilenetv2_050"])
@pytest.mark.parametrize("size", [16, 64])
def test_outputs_and_gradients_equal_timms(name, size):
    torch.manual_seed(0)
    plain = timm.create_model(name, num_classes=0).double()
    for parameter in plain.parameters():  # timm starts each residual branch at zero.
        parameter.data += 0.01 * torch.randn_like(parameter)
    short, images = copy.deepcopy(plain), torch.randn(4, 3, size, size, dtype=torch.float64)
    skip_padding_taps(short)

    def results(model):
        output = model(images)
        return output, torch.autograd.grad(output.square().mean(), list(model.parameters()))

    torch.testing.assert_close(results(short), results(plain))
