"""Flipping and zooming an image after the backbone, which therefore sees it only once.

A mirror image's tokens are nearly a linear function of the original's, and a zoomed one's are
nearly their interpolation. Shapes: B images, h × w tokens of C channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longtail import ops
from longtail.ops.boxes import box_area
from longtail.ops.windows import cell_centres, tents
from longtail.structures.batch import Batch

_ZOOMED_SHARE = 0.7
_MIN_VISIBLE = 0.3  # of an object's box
_RIDGE = 0.01


class TokenAugmentation(nn.Module):
    mirroring: Tensor  # [C, C], what a flip adds to each token

    def __init__(self, channels: int, stride: int, flip: bool, zoom: float) -> None:
        super().__init__()
        self.stride, self.flip, self.zoom = stride, flip, zoom
        self.register_buffer("mirroring", torch.zeros(channels, channels))

    def fit(self, tokens: Tensor, mirrored: Tensor) -> None:
        """To pairs [N, C] of one patch's tokens in an image and in its mirror image."""
        before, after = (
            torch.cat([tokens, mirrored]).double(),
            torch.cat([mirrored, tokens]).double(),
        )
        gram = before.T @ before + _RIDGE * len(before) * torch.eye(before.shape[1])
        self.mirroring.copy_(torch.linalg.solve(gram, before.T @ (after - before)))

    def forward(self, tokens: Tensor, pixels: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Batch]:
        """`tokens` are [B, h, w, C]. Shapes stay, so an enlarged image is cropped at random."""
        count, height, width, _ = tokens.shape
        draws = torch.rand(count, 5, device=tokens.device)
        is_flipped = (draws[:, 0] < 0.5) & self.flip
        zoom = self.zoom ** ((2 * draws[:, 1:2] - 1) * (draws[:, 2:3] < _ZOOMED_SHARE))

        # All these are [B, 2], as x and y in pixels.
        sizes = batch.sizes.flip(1)
        canvas = torch.stack(
            [torch.full_like(zoom[:, 0], n * self.stride) for n in (width, height)], 1
        )
        extent = (sizes / self.stride).ceil() * self.stride
        visible = extent.minimum(canvas / zoom)
        corner = draws[:, 3:] * (extent - visible)
        backwards = F.pad(is_flipped[:, None], (0, 1))
        start, scale = corner + visible * backwards, torch.where(backwards, -zoom, zoom)
        filled = torch.where(backwards, visible, visible.minimum(sizes - corner)) * zoom

        first, last = start / self.stride, (start + canvas / scale) / self.stride
        down = tents(first[:, 1], last[:, 1], height, height)
        across = tents(first[:, 0], last[:, 0], width, width)
        tokens = across[:, None] @ (down @ tokens.flatten(2)).reshape(tokens.shape)
        tokens = tokens + tokens @ self.mirroring * is_flipped[:, None, None, None]
        moved = _moved(batch, start, scale, filled.round().long().clamp(min=1).flip(1))
        return tokens, _resampled(pixels, start, scale), moved


def _resampled(pixels: Tensor, start: Tensor, scale: Tensor) -> Tensor:
    x, y = (
        (start[:, axis, None] + cell_centres(side, start.device) / scale[:, axis, None]) * 2 / side
        - 1
        for axis, side in enumerate((pixels.shape[3], pixels.shape[2]))
    )
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[..., None]), -1)
    return F.grid_sample(pixels, grid, align_corners=False).contiguous(
        memory_format=torch.channels_last
    )


def _moved(batch: Batch, start: Tensor, scale: Tensor, sizes: Tensor) -> Batch:
    """With each point of the ground truth at (point − start) × scale, and the same `images`."""
    start, scale = start.repeat(1, 2), scale.repeat(1, 2)
    ends = (batch.boxes - start[:, None]) * scale[:, None]
    whole = torch.cat(
        [ends[..., :2].minimum(ends[..., 2:]), ends[..., :2].maximum(ends[..., 2:])], 2
    )
    boxes = ops.clip_boxes(whole, sizes)
    is_object = torch.arange(boxes.shape[1], device=boxes.device) < batch.counts[:, None]
    keep = is_object & (box_area(boxes) > _MIN_VISIBLE * box_area(whole))
    order = (~keep).byte().argsort(stable=True)

    edges, spans = batch.outlines.edges, batch.outlines.spans
    rows = torch.arange(len(edges), device=edges.device)[:, None]
    owner = (
        ((rows >= spans[:, 0, 0]) & (rows < (spans[..., 1] * is_object).amax(1))).byte().argmax(1)
    )
    edges = torch.cat([(edges[:, :4] - start[owner]) * scale[owner], edges[:, 4:]], 1)
    return batch._replace(
        sizes=sizes,
        boxes=ops.take(boxes, order),
        classes=batch.classes.gather(1, order),
        counts=keep.sum(1),
        outlines=batch.outlines._replace(edges=edges, spans=ops.take(spans, order)),
    )
