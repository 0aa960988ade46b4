"""Faster forms of detectron2's `Conv2d`, with the same parameters and results."""

import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn

from longtail.ops.winograd import suits_winograd, winograd_conv


class WinogradConv2d(Conv2d):
    """Uses Winograd's algorithm where that pays."""

    def forward(self, x: Tensor) -> Tensor:
        x = self.convolve(x, self.weight, self.bias)
        x = x if self.norm is None else self.norm(x)
        return x if self.activation is None else self.activation(x)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry = self.kernel_size, self.stride, self.padding, self.dilation, self.groups
        if geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and suits_winograd(x, weight):
            return winograd_conv(x, weight, bias)
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)


def use_winograd(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is Conv2d:
            module.__class__ = WinogradConv2d


class FoldedConv2d(WinogradConv2d):
    """A convolution whose norm, of fixed statistics, scales its weights and not its output."""

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weight = self.weight * scale[:, None, None, None]
        x = self.convolve(x, weight, norm.bias - norm.running_mean * scale)
        return x if self.activation is None else self.activation(x)


def fold_frozen_norms(backbone: nn.Module, train_affine: bool) -> None:
    """With `train_affine`, a trainable convolution's norm learns its scale and shift."""
    modules: list[Conv2d] = [module for module in backbone.modules() if type(module) is Conv2d]
    for conv in modules:
        if isinstance(conv.norm, FrozenBatchNorm2d) and conv.bias is None:
            conv.__class__ = FoldedConv2d
            if train_affine and conv.weight.requires_grad:
                # It is never called, so its statistics stay fixed.
                conv.norm = nn.BatchNorm2d(conv.out_channels)
