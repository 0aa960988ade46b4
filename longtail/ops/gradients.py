"""Functions whose backward pass is not the usual one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.ops.dispatch import no_autocast


def scale_gradient(x: Tensor, factor: Tensor | float) -> Tensor:
    """`x` itself, whose gradient is multiplied on the way back."""
    return x.detach() + (x - x.detach()) * factor


def upsample_twice(x: Tensor) -> Tensor:
    """Nearest-neighbour upsampling of maps [B, C, H, W]."""
    with no_autocast(x):  # which on a GPU would widen the maps to float32
        if torch.compiler.is_compiling():
            return _UpsampleTwice.apply(x)
        return F.interpolate(x, scale_factor=2.0)


class _UpsampleTwice(torch.autograd.Function):
    """The compiler's own backward pass makes an atomic addition for every element."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return F.interpolate(x, scale_factor=2.0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        even, odd = gradient[:, :, ::2], gradient[:, :, 1::2]
        return even[..., ::2] + even[..., 1::2] + odd[..., ::2] + odd[..., 1::2]
