"""Folding frozen batch norms into their convolutions, which saves a pass over each map."""

from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn


class FoldedConv2d(Conv2d):
    """A convolution whose norm, of fixed statistics, scales its weights and not its output."""

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weight = self.weight * scale[:, None, None, None]
        x = self._conv_forward(x, weight, norm.bias - norm.running_mean * scale)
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
