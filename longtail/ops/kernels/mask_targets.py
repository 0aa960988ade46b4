"""Mask targets, one program a region."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longtail.ops.mask_targets import Outlines, mask_scales


@triton.jit
def _snap(value: tl.tensor, origin: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return (5.0 * ((tl.load(value) - origin) * scale) + 0.5).to(tl.int64)


@triton.jit
def _rasterize(
    edges: tl.tensor,
    spans: tl.tensor,
    boxes: tl.tensor,
    scales: tl.tensor,
    masks_out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    region = tl.program_id(0)
    left, top = tl.load(boxes + region * 4), tl.load(boxes + region * 4 + 1)
    scale_x, scale_y = tl.load(scales + region * 2), tl.load(scales + region * 2 + 1)
    row, column = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    x = 5 * column + 2
    mask = tl.zeros([BLOCK, BLOCK], tl.int1)
    inside = tl.zeros([BLOCK, BLOCK], tl.int1)
    polygon = tl.zeros([], tl.float32)
    for number in range(tl.load(spans + region * 2), tl.load(spans + region * 2 + 1)):
        edge = edges + number * 5
        if tl.load(edge + 4) != polygon:
            polygon = tl.load(edge + 4)
            mask |= inside
            inside = tl.zeros([BLOCK, BLOCK], tl.int1)

        ax, ay = _snap(edge, left, scale_x), _snap(edge + 1, top, scale_y)
        bx, by = _snap(edge + 2, left, scale_x), _snap(edge + 3, top, scale_y)
        x1, x2 = tl.minimum(ax, bx), tl.maximum(ax, bx)
        y1 = tl.where(ax > bx, by, ay)
        dx, dy = x2 - x1, tl.where(ax > bx, ay, by) - y1
        rounding = tl.where(dx >= tl.abs(dy), dx - tl.abs(dy), tl.where(dy > 0, -1, 0))
        # Triton's `//` rounds toward zero, which differs only above the mask's first row.
        y = (2 * dx * y1 + (2 * (x - x1) + 1) * dy + rounding) // tl.maximum(2 * dx, 1)
        inside ^= (x1 <= x) & (x < x2) & (y < 5 * row + 3)
    out = masks_out + (region * SIZE + row) * SIZE + column
    tl.store(out, mask | inside, (row < SIZE) & (column < SIZE))


def rasterize(outlines: Outlines, spans: Tensor, boxes: Tensor, size: int) -> Tensor:
    masks = boxes.new_empty(len(boxes), size, size, dtype=torch.bool)
    if len(boxes):
        scales = mask_scales(boxes, size)
        inputs = (part.contiguous() for part in (outlines.edges, spans, boxes, scales))
        block = triton.next_power_of_2(size)
        _rasterize[(len(boxes),)](*inputs, masks, size, block, enable_fp_fusion=False)
    return masks
