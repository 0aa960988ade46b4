"""Non-maximum suppression that returns a mask, and so keeps its shape."""

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from longtail.ops.boxes import pairwise_iou, take
from longtail.ops.dispatch import chosen_kernels

_MAX_PAIRS = 2**28  # of boxes, held at once


def nms(boxes: Tensor, valid: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Which of `boxes` [B, N, 4], sorted best first, survive greedy suppression.

    A surviving box suppresses the later ones of its row that have its label and an IoU with it
    above `threshold`. Boxes that are not `valid` [B, N] neither suppress nor survive.
    """
    if kernels := chosen_kernels():
        return kernels.nms(boxes, valid, labels, threshold)
    form = _with_torchvision if boxes.is_cpu else _with_fixed_shapes
    return form(boxes, valid, labels, threshold)


def _with_torchvision(boxes: Tensor, valid: Tensor, labels: Tensor, threshold: float) -> Tensor:
    keep = torch.zeros_like(valid)
    for row in range(len(boxes)):
        index = valid[row].nonzero()[:, 0]
        # Labels are kept apart by moving their boxes apart, which float64 does without rounding.
        chosen, order = boxes[row, index].double(), -index.double()
        apart = chosen + labels[row, index, None] * 2.0**17
        keep[row, index[torchvision.ops.nms(apart, order, threshold)]] = True
    return keep


def _with_fixed_shapes(boxes: Tensor, valid: Tensor, labels: Tensor, threshold: float) -> Tensor:
    rows = max(_MAX_PAIRS // max(boxes.shape[1], 1) ** 2, 1)
    if len(boxes) > rows:
        parts = zip(boxes.split(rows), valid.split(rows), labels.split(rows), strict=True)
        return torch.cat([_with_fixed_shapes(*part, threshold) for part in parts])
    overlaps = [pairwise_iou(part, boxes) > threshold for part in boxes.split(128, 1)]
    suppresses = (torch.cat(overlaps, 1) & (labels[:, :, None] == labels[:, None])).triu_(1)
    keep = valid.clone()
    for i in range(boxes.shape[1]):
        keep.masked_fill_(suppresses[:, i] & keep[:, i, None], False)
    return keep


def distinct_best(
    boxes: Tensor, scores: Tensor, candidates: int, threshold: float, count: int
) -> tuple[Tensor, Tensor]:
    """The best `count` of `boxes` [B, N, 4] that survive NMS among the best `candidates`.

    Scores below 0 are padding. Returns the places [B, count], and which of them are in use.
    """
    is_finite = boxes.sum(-1).isfinite() & scores.isfinite()
    # Spare candidates keep the shapes fixed, however few boxes there are.
    spare = max(candidates, count)
    scores, order = F.pad(torch.where(is_finite, scores, -1), (0, spare), value=-2).topk(spare)
    order = order * (scores >= 0)
    keep = nms(take(boxes, order), scores >= 0, torch.zeros_like(order), threshold)
    scores, kept = torch.where(keep, scores, -1).topk(count)
    return order.gather(1, kept), scores >= 0
