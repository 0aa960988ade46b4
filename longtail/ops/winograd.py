"""Wide 3×3 convolutions for a CPU in float32, by Winograd's minimal filtering F(4×4, 3×3).

Each 6×6 tile of the input gives 4×4 outputs from 36 multiplications a pair of channels, where a
direct convolution needs 144. cuDNN does this on a GPU, and oneDNN does not on a CPU.

Shapes: T tiles, C channels in, K channels out.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_STEP, _TILE = 4, 6
_POINTS = (0, 1, -1, 0.5, -2)  # these round less than the usual 0, ±1, ±2
_TILES_AT_ONCE = 256  # so that a piece stays in the cache
# With less, the transforms cost more than they save.
_MIN_CHANNELS, _MIN_TILES = 256, 512


def _evaluation(terms: int) -> Tensor:
    """The matrix that evaluates a polynomial at the points, and at infinity."""
    powers = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([powers, torch.eye(terms, dtype=torch.float64)[-1:]])


def _on_both_axes(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


_INPUT = _on_both_axes(_evaluation(_TILE).inverse().T)  # [36, 36]
_FILTER = _on_both_axes(_evaluation(3))  # [36, 9]
_OUTPUT = _on_both_axes(_evaluation(_STEP).T)  # [16, 36]


def suits_winograd(x: Tensor, weight: Tensor) -> bool:
    """For a 3×3 convolution with a stride and a padding of 1."""
    if not x.is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    tiles = x.shape[0] * x.shape[2] * x.shape[3] // _STEP**2
    return is_float32 and min(weight.shape[:2]) >= _MIN_CHANNELS and tiles >= _MIN_TILES


def winograd_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)`, to within rounding, in the layout of `x`."""
    y = _Convolution.apply(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)
    return y if x.stride(1) == 1 else y.contiguous()


class _Convolution(torch.autograd.Function):
    """On maps [B, H, W, C]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _convolve(gradient, weight.transpose(0, 1).flip(2, 3), None) if needs_x else None,
            _weight_gradient(x, gradient) if needs_weight else None,
            gradient.sum((0, 1, 2)) if needs_bias else None,
        )


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    channels = len(weight)
    filters = _transformed(_FILTER, weight.permute(2, 3, 1, 0).flatten(0, 1))  # [36, C, K]
    y = x.new_empty(*x.shape[:3], channels)
    for images, rows in _pieces(x):
        products = _transformed(_INPUT, _tiles(x[images], rows, margin=1)) @ filters
        outputs, target = _transformed(_OUTPUT, products), y[images, rows]
        if bias is not None:
            outputs += bias
        count, height, width, _ = target.shape
        outputs = outputs.view(_STEP, _STEP, count, -(-height // _STEP), -1, channels)
        outputs = outputs.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)
        target.copy_(outputs[:, :height, :width])
    return y


def _weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    total = x.new_zeros(_TILE**2, x.shape[3], gradient.shape[3])
    for images, rows in _pieces(x):
        inputs = _transformed(_INPUT, _tiles(x[images], rows, margin=1))
        outputs = _transformed(_OUTPUT.T, _tiles(gradient[images], rows, margin=0))
        total.baddbmm_(inputs.transpose(1, 2), outputs)
    return _transformed(_FILTER.T, total).unflatten(0, (3, 3)).permute(3, 2, 0, 1)


def _transformed(matrix: Tensor, tiles: Tensor) -> Tensor:
    """`matrix` times the first axis of `tiles`."""
    return (matrix @ tiles.flatten(1)).unflatten(1, tiles.shape[1:])


def _pieces(x: Tensor) -> Iterator[tuple[slice, slice]]:
    """The images and rows of each piece: several small maps, or a band of a large one."""
    down, across = (-(-side // _STEP) for side in x.shape[1:3])
    images = max(_TILES_AT_ONCE // (down * across), 1)
    rows = max(_TILES_AT_ONCE // across, 1) * _STEP
    for first in range(0, len(x), images):
        for top in range(0, x.shape[1], rows):
            yield slice(first, first + images), slice(top, min(top + rows, x.shape[1]))


def _tiles(x: Tensor, rows: slice, margin: int) -> Tensor:
    """[pixels of a tile, T, C]: the 4×4 tiles of those rows, each with a margin round it."""
    top, bottom = rows.start - margin, rows.stop + (rows.start - rows.stop) % _STEP + margin
    above, below = max(-top, 0), max(bottom - x.shape[1], 0)
    right = -x.shape[2] % _STEP + margin
    band = F.pad(x[:, top + above : bottom], (0, 0, margin, right, above, below))
    side = _STEP + 2 * margin
    tiles = band.unfold(1, side, _STEP).unfold(2, side, _STEP).permute(4, 5, 0, 1, 2, 3)
    return tiles.reshape(side**2, -1, x.shape[3])
