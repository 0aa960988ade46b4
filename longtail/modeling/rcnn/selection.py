"""From every region's score for every class to detections.

A candidate's fate under NMS depends only on better ones. So boxes are decoded and suppressed only
as far down the scores as can matter, with the same result as if all had been.

Shapes: B images, N regions an image, C classes, K detections an image.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longtail import ops

_CANDIDATES_AT_ONCE = 1024
_UNCAPPED_AT_ONCE = 2**16

Decoder = Callable[[Tensor, Tensor], Tensor]
"""The boxes [rows, n, 4] of some regions [rows, n], for their classes [rows, n] or [rows, 1]."""


class Detections(NamedTuple):
    boxes: Tensor  # [B, K, 4]
    scores: Tensor  # [B, K]
    classes: Tensor  # [B, K]
    proposal: Tensor  # [B, K], the region that each came from
    valid: Tensor  # [B, K]
    masks: Tensor | None = None  # [B, K, M, M], probabilities within the box

    def instances(self, image: int, size: tuple[int, int]) -> Instances:
        keep = self.valid[image]
        found = Instances(
            size,
            pred_boxes=Boxes(self.boxes[image, keep]),
            scores=self.scores[image, keep],
            pred_classes=self.classes[image, keep],
        )
        if self.masks is not None:
            found.pred_masks = self.masks[image, keep, None]
        return found


class Selection(NamedTuple):
    score_threshold: float
    nms_threshold: float
    cap: int

    def best(self, scores: Tensor, decode: Decoder) -> Detections:
        """Each image's `cap` best after per-class NMS, best first. Scores below 0 are padding."""
        waiting, num_classes = scores.nan_to_num(-1).flatten(1), scores.shape[2]
        kept: list[Tensor] = []
        while True:
            score, index = waiting.topk(min(_CANDIDATES_AT_ONCE, waiting.shape[1]))
            waiting.scatter_(1, index, -1)
            regions, classes = index // num_classes, index % num_classes
            boxes, passes = decode(regions, classes), score > self.score_threshold
            fields = [boxes, score, classes, regions, passes & boxes.isfinite().all(-1)]
            if kept:
                fields = [torch.cat(pair, 1) for pair in zip(kept, fields, strict=True)]
            boxes, score, classes, regions, valid = fields
            valid = ops.nms(boxes, valid, classes, self.nms_threshold)
            order = (~valid).byte().argsort(stable=True)[:, : self.cap]
            kept = [ops.take(boxes, order)]
            kept += [field.gather(1, order) for field in (score, classes, regions, valid)]
            if not ((valid.sum(1) < self.cap) & passes[:, -1]).any():
                return Detections(*kept)

    def all_above(self, scores: Tensor, floors: Tensor, decoders: Sequence[Decoder]) -> Detections:
        """All that reach their image's and class's floor [B, C], with no cap, class by class."""
        images = [self._above(*image) for image in zip(scores, floors, decoders, strict=True)]
        return Detections(*(pad_sequence(list(parts), True) for parts in zip(*images, strict=True)))

    def _above(self, scores: Tensor, floors: Tensor, decode: Decoder) -> list[Tensor]:
        # One row of candidates a class, and classes with about as many together.
        lengths, classes = (scores >= floors).sum(0).sort(descending=True)
        counts, start = lengths.tolist(), 0
        found: list[list[Tensor]] = []
        while not found or (start < len(counts) and counts[start]):
            depth = max(counts[start], 1)
            rows = classes[start : start + max(_UNCAPPED_AT_ONCE // depth, 1), None]
            score, regions = scores.T[rows[:, 0]].topk(depth)
            boxes, labels = decode(regions, rows), rows.expand_as(regions)
            valid = (score >= floors[rows]) & boxes.isfinite().all(-1)
            keep = ops.nms(boxes, valid, labels, self.nms_threshold)
            found.append([field[keep] for field in (boxes, score, labels, regions, keep)])
            start += len(rows)
        return [torch.cat(parts) for parts in zip(*found, strict=True)]
