"""Box arithmetic over any leading dimensions."""

from collections.abc import Sequence

import torch
from torch import Tensor


def take(values: Tensor, index: Tensor) -> Tensor:
    """Rows `index` [B, K] of each image's `values` [B, N, D]."""
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[-1]))


def box_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU [..., M, N] of boxes [..., M, 4] and [..., N, 4], equal to detectron2's to the bit."""
    a, b = first[..., :, None, :], second[..., None, :, :]
    width = (a[..., 2].minimum(b[..., 2]) - a[..., 0].maximum(b[..., 0])).clamp_(min=0)
    height = (a[..., 3].minimum(b[..., 3]) - a[..., 1].maximum(b[..., 1])).clamp_(min=0)
    overlap = width.mul_(height)
    return overlap.div_((box_area(a) + box_area(b)).sub_(overlap)).nan_to_num_(0)


def generalized_iou(first: Tensor, second: Tensor, eps: float = 1e-7) -> Tensor:
    """GIoU [...] of pairs of boxes [..., 4], as detectron2's loss has it."""
    inner = first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])
    outer = first[..., 2:].maximum(second[..., 2:]) - first[..., :2].minimum(second[..., :2])
    overlap, hull = inner[..., 0].relu() * inner[..., 1].relu(), outer[..., 0] * outer[..., 1]
    union = box_area(first) + box_area(second) - overlap
    return overlap / (union + eps) - (hull - union) / (hull + eps)


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Boxes [B, N, 4] cut to their images, whose heights and widths are `sizes` [B, 2]."""
    return boxes.clamp(min=0).minimum(sizes.flip(1).repeat(1, 2)[:, None])


def encode_boxes(source: Tensor, target: Tensor, weights: Sequence[float]) -> Tensor:
    """`Box2BoxTransform.get_deltas`, without its read-back. Empty boxes give non-finite rows."""
    size, target_size = source[..., 2:] - source[..., :2], target[..., 2:] - target[..., :2]
    shift = (target[..., :2] + 0.5 * target_size) - (source[..., :2] + 0.5 * size)
    deltas = torch.cat([shift / size, (target_size / size).log()], -1).unbind(-1)
    return torch.stack([d * w for d, w in zip(deltas, weights, strict=True)], -1)


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU [...] of pairs of boxes [..., 4]."""
    return pairwise_iou(first[..., None, :], second[..., None, :])[..., 0, 0]
