"""Drawing the mask head's targets from outlines, on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.ops.dispatch import chosen_kernels
from longtail.ops.outlines import NO_EDGES
from longtail.ops.padding import in_use


class Outlines(NamedTuple):
    """The masks of a batch."""

    edges: Tensor  # [E, 5], as `outlines` describes them
    spans: Tensor  # [B, G, 2], where each object's edges start and end; empty if it has no mask
    max_edges: int  # of any one object
    max_polygons: int

    @staticmethod
    def pack(images: Sequence[Sequence[np.ndarray]], slots: int) -> "Outlines":
        """From the edges of each object of each image."""
        lengths = np.zeros((len(images), slots), np.int64)
        for row, objects in zip(lengths, images, strict=True):
            row[: len(objects)] = [len(edges) for edges in objects]
        ends = lengths.cumsum().reshape(lengths.shape)
        spare = np.zeros((1, NO_EDGES.shape[1]), np.float32)  # for empty spans to point at
        edges = np.concatenate([*(part for objects in images for part in objects), spare])
        return Outlines(
            torch.from_numpy(edges),
            torch.from_numpy(np.stack([ends - lengths, ends], -1)),
            max_edges=int(lengths.max()),
            max_polygons=int(edges[:, 4].max()) + 1,
        )


def mask_scales(boxes: Tensor, size: int) -> Tensor:
    """[R, 2]: a mask's pixels to one of the image's, across and down."""
    return size / (boxes[:, 2:] - boxes[:, :2]).clamp(min=0.1)


def rasterize(outlines: Outlines, spans: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Masks [R, size, size] of the objects at `spans` [R, 2], as seen through `boxes` [R, 4].

    The pixels are pycocotools'. It snaps vertices to a grid five times finer than the mask and
    walks each edge; where that walk crosses a column has a closed form, which is used here.
    """
    if kernels := chosen_kernels():
        return kernels.rasterize(outlines, spans, boxes, size)

    scale = mask_scales(boxes, size)
    device, most = boxes.device, max(outlines.max_edges, 1)
    owned = torch.arange(most, device=device) < spans[:, 1:] - spans[:, :1]
    pairs = in_use(owned)
    region, owned = pairs // most, owned.flatten()[pairs]
    edges = outlines.edges[(spans[region, 0] + pairs % most) * owned]

    ends = (edges[:, :4].unflatten(1, (2, 2)) - boxes[region, None, :2]) * scale[region, None]
    ends = (5 * ends + 0.5).long()
    ends = torch.where(ends[:, :1, :1] > ends[:, 1:, :1], ends.flip(1), ends)
    x1, y1, x2, y2 = ends.flatten(1)[:, :, None].unbind(1)
    dx, dy = x2 - x1, y2 - y1

    column = torch.arange(size, device=device)
    x = 5 * column + 2
    crosses = (x1 <= x) & (x < x2) & owned[:, None]
    rounding = torch.where(dx >= dy.abs(), dx - dy.abs(), -(dy > 0).long())
    y = y1 + ((2 * (x - x1) + 1) * dy + rounding) // (2 * dx).clamp(min=1)
    row = ((y + 2) // 5).clamp(0, size)

    polygon = (region * outlines.max_polygons + edges[:, 4].long())[:, None]
    shape = (len(boxes), outlines.max_polygons, size + 1, size)
    crossings = torch.zeros(shape, dtype=torch.uint8, device=device)  # wrapping keeps the parity
    cell = (polygon * (size + 1) + row) * size + column
    crossings.view(-1).index_add_(0, cell.flatten(), crosses.flatten().byte())
    return (crossings[:, :, :size].cumsum(2, dtype=torch.uint8) & 1).bool().any(1)
