"""Assigning boxes to objects, and drawing the ones that get a loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from longtail.ops.boxes import pairwise_iou
from longtail.ops.dispatch import chosen_kernels

_MAX_PAIRS = 2**22  # IoUs held at once, however many objects there are


class Matches(NamedTuple):
    iou: Tensor  # [B, N], with the best object; 0 in an image that has none
    object: Tensor  # [B, N], which one that is; the first of equals
    is_best: Tensor  # [B, N], whether no box overlaps some object more than this one does


def match(boxes: Tensor, objects: Tensor, counts: Tensor) -> Matches:
    """Matches `boxes` [B or 1, N, 4] with the first `counts` [B] of `objects` [B, G, 4]."""
    if kernels := chosen_kernels():
        return kernels.match(boxes, objects, counts)
    if boxes.is_cpu and len(counts) > 1:  # one crowded image would make all the others pay
        rows = zip(boxes.expand(len(counts), -1, -1), objects, counts, strict=True)
        each = [match(own[None], padded[None, :count], count[None]) for own, padded, count in rows]
        return Matches(*map(torch.cat, zip(*each, strict=True)))
    (batch, slots, _), num_boxes = objects.shape, boxes.shape[1]
    real = torch.arange(slots, device=counts.device) < counts[:, None]
    best = boxes.new_zeros(batch, num_boxes)
    index, is_best = torch.zeros_like(best, dtype=torch.long), best.bool()
    chunk = max(1, _MAX_PAIRS // best.numel())
    for start in range(0, slots, chunk):
        these = real[:, start : start + chunk, None]
        iou = pairwise_iou(objects[:, start : start + chunk], boxes).mul_(these)
        is_best |= ((iou == iou.amax(2, keepdim=True)) & these).any(1)
        value, where = iou.max(1)
        index = torch.where(value > best, where + start, index)
        best = best.maximum(value)
    return Matches(best, index, is_best)


class Drawn(NamedTuple):
    """Positives first, then negatives, then padding."""

    chosen: Tensor  # [B, S]
    positive: Tensor  # [B, S]
    valid: Tensor  # [B, S]


def sample(positive: Tensor, negative: Tensor, total: int, max_positive: int) -> Drawn:
    """Draws up to `max_positive` of `positive` [B, N], and fills up to `total` from `negative`."""
    total = min(total, positive.shape[1])
    noise = torch.rand(positive.shape, device=positive.device) + 1
    positive_key, positives = (noise * positive).topk(min(max_positive, total))
    negative_key, negatives = (noise * negative).topk(total)
    key, order = torch.cat([positive_key * 4, negative_key], 1).topk(total)
    return Drawn(torch.cat([positives, negatives], 1).gather(1, order), key > 3, key > 0)


def draw_by_weight(weights: Tensor, count: int, replace: bool) -> Tensor:
    """Places [B, count] in `weights` [B, N]. Those of weight 0 come last."""
    weights = weights[:, None].expand(-1, count if replace else 1, -1)
    keys = weights / -torch.rand(weights.shape, device=weights.device).clamp(min=1e-20).log()
    return keys.argmax(2) if replace else keys[:, 0].topk(count).indices
