"""A dense, class-agnostic detector with four points a token.

Objects choose their points as in TOOD (Feng et al., 2021). Shapes: B images, G slots for objects in
each, P points, h × w tokens.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longtail import ops
from longtail.modeling.blocks import Residual, conv_block, merged
from longtail.modeling.interface import Losses
from longtail.modeling.refiner.network import FINE_CHANNELS
from longtail.ops.boxes import pairwise_iou
from longtail.ops.windows import cell_centres
from longtail.structures.batch import Batch

_WIDTH = 96
_POINTS_AN_OBJECT = 10


class Dense(NamedTuple):
    fine: Tensor  # [B, FINE_CHANNELS, 2h, 2w]
    points: Tensor  # [P, 2], as x, y
    inside: Tensor  # [B, P], whether the point is in its image
    logits: Tensor  # [B, P]
    boxes: Tensor  # [B, P, 4]

    def proposals(
        self, sizes: Tensor, candidates: int, nms_threshold: float, count: int
    ) -> tuple[Tensor, Tensor]:
        """Boxes [B, count, 4], and their objectness, which is 0 for padding."""
        boxes, scores = ops.clip_boxes(self.boxes.detach(), sizes), self.logits.detach().sigmoid()
        ranks = torch.where(self.inside, scores, -1)
        best, valid = ops.distinct_best(boxes, ranks, candidates, nms_threshold, count)
        return ops.take(boxes, best), scores.gather(1, best) * valid


class Localizer(nn.Module):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.local = nn.Sequential(
            nn.Dropout2d(0.1), conv_block(channels, _WIDTH, 1), Residual(_WIDTH)
        )
        self.context = nn.Sequential(
            conv_block(_WIDTH, _WIDTH, stride=2), *(Residual(_WIDTH, d) for d in (1, 2, 4))
        )
        self.doubling = nn.Sequential(
            Residual(_WIDTH), nn.Conv2d(_WIDTH, 4 * FINE_CHANNELS, 1), nn.PixelShuffle(2)
        )
        self.pixel_input = nn.Sequential(
            conv_block(3, 16, 3, stride=3), conv_block(16, FINE_CHANNELS, 4, stride=2)
        )
        self.fusion = Residual(FINE_CHANNELS)
        self.predictor = nn.Conv2d(FINE_CHANNELS, 5, 1)
        assert self.predictor.bias is not None
        with torch.no_grad():
            self.predictor.weight *= 0.1
            self.predictor.bias.copy_(torch.tensor([-4.0, 1, 1, 1, 1]))

    def forward(self, tokens: Tensor, pixels: Tensor, sizes: Tensor) -> Dense:
        """From `tokens` [B, C, h, w], and the `pixels` that they cover."""
        local = self.local(tokens)
        fine = self.doubling(merged(local, self.context(local)))
        height, width = fine.shape[2], fine.shape[3]
        pixels = F.interpolate(pixels, (6 * height, 6 * width), mode="bilinear")
        fine = self.fusion(fine + self.pixel_input(pixels))
        outputs = self.predictor(fine).float().flatten(2).transpose(1, 2)

        step = self.stride / 2
        y, x = (cell_centres(n, fine.device) * step for n in (height, width))
        points = torch.stack(torch.broadcast_tensors(x, y[:, None]), -1).flatten(0, 1)
        reach = F.softplus(outputs[..., 1:]) ** 2 * self.stride
        boxes = torch.cat([points - reach[..., :2], points + reach[..., 2:]], -1)
        inside = ops.cells_inside(sizes / step, height, width).flatten(1)
        return Dense(fine, points, inside, outputs[..., 0], boxes)

    def losses(self, dense: Dense, batch: Batch) -> Losses:
        targets, matched = self._assign(dense, batch)
        taught = dense.inside & batch.localizes[:, None]
        targets = targets * taught
        errors = F.binary_cross_entropy_with_logits(dense.logits, targets, reduction="none")
        box_errors = 1 - ops.generalized_iou(dense.boxes, ops.take(batch.boxes, matched))
        total = targets.sum().clamp(min=1)
        return {
            "loss_objectness": 0.5 * (errors * taught).sum() / total,
            "loss_proposal": 2.5 * (box_errors * targets).sum() / total,
        }

    @torch.no_grad()
    def _assign(self, dense: Dense, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each point's target objectness [B, P], and its object."""
        objects = batch.boxes
        slots = torch.arange(objects.shape[1], device=objects.device)
        centres = (objects[..., :2] + objects[..., 2:]) / 2
        # Even the smallest object holds a point.
        half = ((objects[..., 2:] - objects[..., :2]) / 2).clamp(min=0.4 * self.stride)
        holds = (slots < batch.counts[:, None])[..., None] & dense.inside[:, None]
        for axis in (0, 1):
            holds &= (dense.points[:, axis] - centres[..., axis, None]).abs() <= half[
                ..., axis, None
            ]

        iou = pairwise_iou(objects, dense.boxes)
        fit = dense.logits.sigmoid().sqrt()[:, None] * (iou + 1e-3) ** 6 * holds
        best = fit.topk(min(_POINTS_AN_OBJECT, fit.shape[2])).indices
        chosen = torch.zeros_like(holds).scatter_(2, best, True) & holds
        matched = ((iou + 1e-6) * chosen).max(1).indices
        chosen &= matched[:, None] == slots[:, None]
        fit = fit * chosen
        # An object's best point aims at the IoU that it has reached.
        targets = fit / fit.amax(2, True).clamp(min=1e-30) * (iou * chosen).amax(2, True)
        return targets.amax(1), matched
