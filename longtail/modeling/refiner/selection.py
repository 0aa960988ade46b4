"""Detections from refined boxes, each of which stands for all classes.

Shapes: B images, R boxes in each, C classes, K detections an image.
"""

import torch
from torch import Tensor

from longtail import ops
from longtail.ops.boxes import pairwise_iou
from longtail.structures.detections import Detections

_SOFTNESS = 0.3
_DUPLICATE = 0.8
_MAX_PAIRS = 2**22  # of one image, held at once


def select(
    boxes: Tensor, scores: Tensor, min_score: float, cap: int, floors: Tensor | None = None
) -> Detections:
    """The best `cap` of `scores` [B, R, C], or with `floors` [B, C] all that reach their floor.

    A score falls with its box's largest IoU with a better one of its class, as in Soft-NMS.
    """
    count, classes = int(scores.shape[1]), int(scores.shape[2])
    scores, iou = scores.nan_to_num(0), pairwise_iou(boxes, boxes)[..., None]
    parts = scores.split(max(_MAX_PAIRS // count**2, 1), 2)
    overlap = torch.cat([(iou * (part[:, None] > part[:, :, None])).amax(2) for part in parts], 2)
    scores = scores * (-(overlap**2) / _SOFTNESS).exp()
    has_area = (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])
    keep = (overlap <= _DUPLICATE) & has_area[..., None]
    if floors is None:
        keep = keep & (scores > min_score)
    else:
        keep = keep & (scores >= floors[:, None])
        cap = max(int(keep.sum((1, 2)).max()), 1)
    scores, index = torch.where(keep, scores, -1).flatten(1).topk(min(cap, count * classes))
    source = index // classes
    return Detections(ops.take(boxes, source), scores, index % classes, source, scores > 0)
