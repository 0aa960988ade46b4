"""ROIAlign over all levels at once, as a small matrix product for each region."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longtail.ops.dispatch import capability
from longtail.ops.pyramid import Pyramid, Regions

_BINS = tl.constexpr(64)  # output bins of one program, in whole rows
_PIXELS = tl.constexpr(32)  # pixels of one product


@triton.jit
def _axis_weights(
    start: tl.tensor,
    step: tl.tensor,
    samples: tl.tensor,
    extent: tl.tensor,
    bins: tl.tensor,
    pixels: tl.tensor,
) -> tl.tensor:
    """[bins, pixels]: each pixel's share, along one axis, in the mean of each bin's samples."""
    weights = tl.zeros([_BINS, _PIXELS], tl.float32)
    for sample in range(samples):
        at = start + (bins + (sample + 0.5) / samples) * step
        on_map = (at >= -1.0) & (at <= extent)
        at = tl.minimum(tl.maximum(at, 0.0), extent - 1.0)
        tent = tl.maximum(1.0 - tl.abs(at[:, None] - pixels[None, :]), 0.0)
        weights += tl.where(on_map[:, None], tent, 0.0)
    return weights / tl.maximum(samples, 1)


@triton.jit
def _pixel(at: tl.tensor, extent: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(at, 0.0), extent - 1.0).to(tl.int32)


@triton.jit
def _roi_align(
    features: tl.tensor,
    boxes: tl.tensor,
    maps: tl.tensor,
    pooled: tl.tensor,
    SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """pooled = weights × the pixels under the box. Backward, features += weightsᵀ × pooled."""
    ROWS: tl.constexpr = _BINS // SIZE
    region, first_row = tl.program_id(0), tl.program_id(1) * ROWS
    first_pixel = tl.load(maps + region * 3)
    height = tl.load(maps + region * 3 + 1).to(tl.int32)
    width = tl.load(maps + region * 3 + 2).to(tl.int32)
    x1, y1 = tl.load(boxes + region * 4), tl.load(boxes + region * 4 + 1)
    step_x = tl.div_rn(tl.load(boxes + region * 4 + 2) - x1, SIZE * 1.0)
    step_y = tl.div_rn(tl.load(boxes + region * 4 + 3) - y1, SIZE * 1.0)
    samples_x = tl.where(RATIO > 0, RATIO, tl.ceil(step_x).to(tl.int32))
    samples_y = tl.where(RATIO > 0, RATIO, tl.ceil(step_y).to(tl.int32))

    left, right = _pixel(tl.floor(x1), width), _pixel(tl.ceil(x1 + SIZE * step_x), width)
    top = _pixel(tl.floor(y1 + first_row * step_y), height)
    bottom = _pixel(tl.ceil(y1 + tl.minimum(first_row + ROWS, SIZE) * step_y), height)
    across = right - left + 1
    count = tl.where(height > 0, across * (bottom - top + 1), 0)

    slot = tl.arange(0, _BINS)
    bin_y, bin_x = first_row + slot // SIZE, slot % SIZE
    channel = (tl.program_id(2) * BLOCK + tl.arange(0, BLOCK))[None, :]
    is_bin = ((slot < ROWS * SIZE) & (bin_y < SIZE))[:, None] & (channel < CHANNELS)
    bins = (
        pooled + ((region.to(tl.int64) * SIZE + bin_y) * SIZE + bin_x)[:, None] * CHANNELS + channel
    )
    if BACKWARD:
        gradient = tl.load(bins, is_bin, 0.0)
    else:
        total = tl.zeros([_BINS, BLOCK], tl.float32)
    for start in range(0, count, _PIXELS):
        number = start + tl.arange(0, _PIXELS)
        y, x = top + number // across, left + number % across
        weights = _axis_weights(y1, step_y, samples_y, height, bin_y, y)
        weights *= _axis_weights(x1, step_x, samples_x, width, bin_x, x)
        shares = weights.to(pooled.dtype.element_ty)
        window = features + (first_pixel + y * width + x)[:, None] * CHANNELS + channel
        is_pixel = (number < count)[:, None] & (channel < CHANNELS)
        if BACKWARD:
            spread = tl.dot(tl.trans(shares), gradient, input_precision="ieee")
            tl.atomic_add(window, spread, is_pixel, sem="relaxed")
        else:
            total = tl.dot(shares, tl.load(window, is_pixel, 0.0), total, input_precision="ieee")
    if not BACKWARD:
        tl.store(bins, total.to(pooled.dtype.element_ty), is_bin)


def _max_block(pooled: Tensor) -> int:
    """The channels of one program. GPUs before Ampere have only 64 KiB of shared memory."""
    return 512 // pooled.element_size() if capability(pooled.device) >= (8, 0) else 128


class _Read:
    """One set of regions, located in the flat pyramid."""

    def __init__(self, pyramid: Pyramid, regions: Regions) -> None:
        self.size, self.ratio = regions.size, regions.sampling_ratio
        self.boxes, self.maps = (part.contiguous() for part in pyramid.locate(regions))

    def run(self, features: Tensor, pooled: Tensor, backward: bool) -> Tensor:
        """`features` are [pixels, C], and `pooled` is [R, size, size, C]."""
        channels = features.shape[1]
        block = min(max(triton.next_power_of_2(channels), 16), _max_block(pooled))
        rows = _BINS.value // self.size
        grid = (len(pooled), triton.cdiv(self.size, rows), triton.cdiv(channels, block))
        if len(pooled):
            constants = (self.size, self.ratio, channels, block, backward)
            _roi_align[grid](features, self.boxes, self.maps, pooled, *constants, num_warps=8)
        return pooled


class _ReadPyramid(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, reads: Sequence[_Read], pixels: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.shape, ctx.reads, ctx.pixels = features.shape, reads, pixels
        found = []
        for read in reads:
            pooled = features.new_empty(len(read.boxes), read.size, read.size, features.shape[1])
            found.append(read.run(features, pooled, backward=False))
        return (*found, *([] if pixels is None else [features[pixels]]))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        total = gradients[0].new_zeros(ctx.shape, dtype=torch.float32)
        for read, gradient in zip(ctx.reads, gradients, strict=False):
            read.run(total, gradient.contiguous(), backward=True)
        if ctx.pixels is not None:
            total.index_add_(0, ctx.pixels.flatten(), gradients[-1].flatten(0, -2).float())
        return total.to(gradients[0].dtype), None, None


def read_pyramid(
    pyramid: Pyramid, regions: Sequence[Regions], pixels: Tensor | None
) -> list[Tensor]:
    reads = [_Read(pyramid, part) for part in regions]
    found = _ReadPyramid.apply(pyramid.pixels.flatten(0, 1).contiguous(), reads, pixels)
    return [part.permute(0, 3, 1, 2) for part in found[: len(reads)]] + list(found[len(reads) :])
