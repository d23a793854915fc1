"""A shortcut for convolutions that see one pixel, as the last stage of a ResNet does at 32 px.

Every tap but the central one meets only padding. Leaving them out gives the same result with a ninth of
the arithmetic, in the layers that hold most of the weights.
"""

import torch.nn.functional as F
from torch import Tensor, nn

KERNEL_PADDING_DILATION = (3, 3), (1, 1), (1, 1)


def skip_padding_taps(backbone: nn.Module) -> None:
    """In place. Parameters keep their names and shapes."""
    for layer in backbone.modules():
        if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros":
            continue
        if (layer.kernel_size, layer.padding, layer.dilation) == KERNEL_PADDING_DILATION:
            layer.__class__ = _Conv3x3


class _Conv3x3(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if input.shape[2:] == (1, 1):
            return F.conv2d(input, self.weight[:, :, 1:2, 1:2], self.bias, groups=self.groups)
        return super().forward(input)
