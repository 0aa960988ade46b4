"""From every RoI's score for every class to detections.

A candidate's fate under NMS depends only on better ones. So boxes are decoded and suppressed only
as far down the scores as can matter, with the same result as if all had been.

Shapes: B images, N RoIs an image, C classes, K detections an image.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longtail import ops
from longtail.structures.detections import Detections

_CANDIDATES_AT_ONCE = 1024
_UNCAPPED_AT_ONCE = 2**16

Decoder = Callable[[Tensor, Tensor], Tensor]
"""The boxes [rows, n, 4] of some RoIs [rows, n], for their classes [rows, n] or [rows, 1]."""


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

    def best_of_all(self, scores: Tensor, boxes: Tensor) -> Detections:
        """The same from `boxes` [B, N, C, 4]. It does more work, and never waits for the device."""
        images, rois, _ = scores.shape
        scores, order = scores.nan_to_num(-1).transpose(1, 2).sort(descending=True, stable=True)
        boxes = boxes.transpose(1, 2).take_along_dim(order[..., None], 2)
        valid = ((scores > self.score_threshold) & boxes.isfinite().all(-1)).flatten(0, 1)
        labels = torch.zeros_like(valid, dtype=torch.long)  # each row is one class already
        keep = ops.nms(boxes.flatten(0, 1), valid, labels, self.nms_threshold)
        scores = torch.where(keep.view(images, -1), scores.flatten(1), -1)
        scores, index = scores.topk(min(self.cap, scores.shape[1]))
        proposal = order.flatten(1).gather(1, index)
        boxes = ops.take(boxes.flatten(1, 2), index)
        return Detections(boxes, scores, index // rois, proposal, scores >= 0)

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
