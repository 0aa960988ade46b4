"""The small convolutional blocks of the localiser and the refiner."""

import torch.nn.functional as F
from torch import Tensor, nn


class _BatchNorm(nn.BatchNorm2d):
    averaged_buffers = ("running_mean", "running_var")  # over processes


def conv_block(
    before: int, after: int, kernel: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Its output is `stride` times smaller than its input."""
    padding = (dilation * (kernel - 1) - stride + 2) // 2
    conv = nn.Conv2d(before, after, kernel, stride, padding, dilation, bias=False)
    return nn.Sequential(conv, _BatchNorm(after), nn.ReLU(inplace=True))


class Residual(nn.Module):
    def __init__(self, channels: int, dilation: int = 1) -> None:
        super().__init__()
        self.block = conv_block(channels, channels, dilation=dilation)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x)


def merged(fine: Tensor, coarse: Tensor) -> Tensor:
    """The sum of a map and one of twice its stride."""
    return fine + F.interpolate(coarse, scale_factor=2.0)[:, :, : fine.shape[2], : fine.shape[3]]
