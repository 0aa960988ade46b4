"""ROIAlign for the CPU, as one sparse matrix times the pyramid's pixels.

torchvision's CPU kernel needs float32 maps with the channels outermost, and its backward pass
runs on one core: together, 40% of a ResNet-50 step. This form's shapes depend on the boxes.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Rows(NamedTuple):
    """A sparse matrix, row after row."""

    lengths: Tensor
    columns: Tensor
    values: Tensor

    def times(self, dense: Tensor) -> Tensor:
        starts, values = self.lengths.cumsum(0) - self.lengths, self.values.to(dense.dtype)
        return F.embedding_bag(self.columns, dense, starts, mode="sum", per_sample_weights=values)

    def transposed(self, num_columns: int) -> "Rows":
        order = self.columns.argsort(stable=True)
        rows = torch.repeat_interleave(self.lengths)
        return Rows(self.columns.bincount(minlength=num_columns), rows[order], self.values[order])


class SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, matrix: Rows) -> Tensor:
        ctx.matrix, ctx.count = matrix, len(dense)
        return matrix.times(dense.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.matrix.transposed(ctx.count).times(gradient.contiguous()), None


def picking_rows(pixels: Tensor) -> Rows:
    return Rows(torch.ones_like(pixels), pixels, torch.ones(len(pixels)))


def pooling_rows(boxes: Tensor, maps: Tensor, size: int, ratio: int) -> Rows:
    """One row for each bin of each of `boxes` [R, 4], which are in the pixels of their maps.

    `maps` [R, 3] are those maps' first pixels, heights and widths.
    """
    first_pixel, height, width = maps.unbind(1)
    ys = _axis(boxes[:, 1], boxes[:, 3], height, size, ratio)
    xs = _axis(boxes[:, 0], boxes[:, 2], width, size, ratio)
    owner = torch.repeat_interleave(ys.lengths) // size
    row_starts = first_pixel[owner] + ys.columns * width[owner]

    # A bin's weights are the outer product of its row's and its column's.
    bins = torch.arange(len(boxes) * size).view(-1, size)
    y_bin, x_bin = (
        part.flatten() for part in torch.broadcast_tensors(bins[..., None], bins[:, None])
    )
    line_bin, line = _ranges((ys.lengths.cumsum(0) - ys.lengths)[y_bin], ys.lengths[y_bin])
    across = x_bin[line_bin]
    of_line, x = _ranges((xs.lengths.cumsum(0) - xs.lengths)[across], xs.lengths[across])
    return Rows(
        ys.lengths[y_bin] * xs.lengths[x_bin],
        row_starts[line].index_select(0, of_line) + xs.columns.index_select(0, x),
        ys.values[line].index_select(0, of_line) * xs.values.index_select(0, x),
    )


def _axis(start: Tensor, stop: Tensor, extent: Tensor, size: int, ratio: int) -> Rows:
    """One row for each of the R × size bins along an axis: the mean of its samples' tents."""
    step = (stop - start) / size
    counts = torch.full_like(extent, ratio) if ratio else step.ceil().long().clamp(min=0)
    samples = (counts * (extent > 0)).repeat_interleave(size)
    bin_, sample = _ranges(torch.zeros_like(samples), samples)
    region = bin_ // size
    at = start[region] + (bin_ % size + (sample + 0.5) / counts[region]) * step[region]
    share = ((at >= -1) & (at <= extent[region])) / counts[region]

    last = extent[region] - 1
    at = at.clamp(min=0).minimum(last)
    pixels = torch.stack([at.long(), (at.long() + 1).minimum(last)])
    weights = torch.stack([1 - at.frac(), at.frac()]) * share
    keys, slot = (bin_ << 32 | pixels).unique(return_inverse=True)
    values = torch.zeros(len(keys)).index_add_(0, slot.flatten(), weights.flatten())
    return Rows((keys >> 32).bincount(minlength=len(samples)), keys & 0xFFFFFFFF, values)


def _ranges(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The ranges end to end: which one each number is from, and the numbers."""
    owner = torch.repeat_interleave(lengths)
    return owner, torch.arange(len(owner)) + (starts + lengths - lengths.cumsum(0)).index_select(
        0, owner
    )
