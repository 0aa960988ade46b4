"""How the refiner is trained, and how it is run. Shapes: B images, R boxes in each."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor

from longtail import ops
from longtail.config import add_check, add_keys
from longtail.config.limits import POSITIVE, Limit, one_of, violations
from longtail.errors import UserError
from longtail.modeling.interface import Losses
from longtail.modeling.refiner.network import (
    BINS,
    Refined,
    RefinerNetwork,
    Views,
    origin_and_span,
    quality_target,
)
from longtail.ops.windows import bin_centres
from longtail.structures.batch import Batch
from longtail.structures.classes import Classes

add_keys({"MODEL.REFINER": {"ENABLED": False, "OBJECTS": 6, "PROPOSALS": 8, "PASSES_TEST": 2}})

CANDIDATES = 60  # the best proposals, from which training draws
_REACH = 0.35  # the IoU from which a box is taught to move to its object
_DUPLICATE = 0.8  # the IoU at which two boxes are one, between passes
_BOXES_AT_ONCE = 300  # of each image


class Refiner(RefinerNetwork):
    class_weights: Tensor

    def __init__(
        self,
        cfg: CfgNode,
        classes: Classes,
        fine_channels: int,
        layers: int,
        layer_channels: int,
        masks: bool,
    ) -> None:
        super().__init__(fine_channels, layers, layer_channels, masks)
        own = cfg.MODEL.REFINER
        self.num_objects, self.num_proposals = own.OBJECTS, own.PROPOSALS
        self.passes = own.PASSES_TEST
        if masks and "mask" not in cfg.MODEL.LOSSES:
            raise UserError(
                "Training the refiner without masks would ruin its masks. Give every stage masks "
                "and the mask loss, or set MODEL.MASK_ON False."
            )
        counts = torch.tensor(classes.instance_counts).clamp(min=1)
        self.register_buffer("class_weights", counts**-0.3, persistent=False)

    def losses(self, views: Views, proposals: Tensor, scores: Tensor, batch: Batch) -> Losses:
        """From `proposals` [B, CANDIDATES, 4], whose `scores` are 0 for padding."""
        starts, valid = self._draw(proposals, scores, batch)
        start_iou, matched, _ = ops.match(starts, batch.boxes, batch.counts)
        objects, near = ops.take(batch.boxes, matched), valid & (start_iou > _REACH)
        refined = self(views, starts)

        origin, span = origin_and_span(refined.windows)
        bins = bin_centres(BINS, starts.device)
        places = ((objects - origin) / span).clamp(0.5 / BINS, 1 - 0.5 / BINS)
        two_bins = (1 - (places[..., None] - bins).abs() * BINS).clamp(min=0)
        side_errors = -(two_bins * refined.sides).sum(-1).mean(-1)
        box_errors = 1 - ops.generalized_iou(refined.boxes, objects)
        iou = ops.paired_iou(refined.boxes.detach(), objects) * (batch.counts > 0)[:, None]
        losses = {
            "loss_refine_box": ops.masked_mean(0.5 * side_errors + 2 * box_errors, near),
            "loss_refine_iou": 2 * ops.masked_mean(_quality_errors(refined.quality, iou), valid),
        }
        if self.mask_head is not None:
            losses |= _mask_losses(refined, batch, matched, iou, near, valid)
        return losses

    @torch.no_grad()
    def _draw(self, proposals: Tensor, scores: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Jittered objects, with rare ones favoured, and proposals, with good ones favoured."""
        slots = torch.arange(batch.boxes.shape[1], device=scores.device)
        is_object = slots < batch.counts[:, None]
        weights = self.class_weights[batch.classes * is_object] * is_object
        chosen = ops.draw_by_weight(weights, self.num_objects, replace=True)
        objects = ops.take(batch.boxes, chosen)
        spread = 0.03 + 0.19 * torch.rand_like(objects[..., :1])
        noise = torch.randn_like(objects).clamp(-2, 2) * spread
        jittered = objects + noise * origin_and_span(objects)[1]

        is_near = ops.match(proposals, batch.boxes, batch.counts).iou > _REACH
        drawn = ops.draw_by_weight(scores.sqrt() * (1 + 2 * is_near), self.num_proposals, False)
        valid = torch.cat([is_object.gather(1, chosen), scores.gather(1, drawn) > 0], 1)
        starts = torch.cat([jittered, ops.take(proposals, drawn)], 1)
        return torch.where(valid[..., None], starts, 0), valid & batch.localizes[:, None]

    def once(self, views: Views, boxes: Tensor) -> Refined:
        """One pass, with the boxes cut to their images."""
        pieces = [boxes] if torch.jit.is_tracing() else boxes.split(_BOXES_AT_ONCE, 1)
        parts = [self(views, piece) for piece in pieces]
        fields: list[Any] = [
            None if own[0] is None else torch.cat(own, 1) for own in zip(*parts, strict=True)
        ]
        refined = Refined(*fields)
        return refined._replace(boxes=ops.clip_boxes(refined.boxes, views.sizes))

    def refine(
        self, views: Views, boxes: Tensor, scores: Tensor, valid: Tensor, count: int
    ) -> tuple[Refined, Tensor, Tensor]:
        """All passes over `count` boxes. A second pass takes the better half, less duplicates.

        Also returns the place [B, R] in `boxes` of each result, and whether it is in use.
        """
        refined = self.once(views, torch.where(valid[..., None], boxes, 0))
        source = torch.arange(count, device=boxes.device).expand(boxes.shape[0], -1)
        if self.passes == 2:
            merit = torch.where(valid, scores.sqrt() * refined.quality.sigmoid(), -1)
            half = (count + 1) // 2
            source, valid = ops.distinct_best(refined.boxes, merit, count, _DUPLICATE, half)
            refined = self.once(views, ops.take(refined.boxes, source))
        return refined, source, valid


def _quality_errors(logits: Tensor, iou: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, quality_target(iou), reduction="none")


def _mask_losses(
    refined: Refined, batch: Batch, matched: Tensor, box_iou: Tensor, near: Tensor, valid: Tensor
) -> Losses:
    assert refined.masks is not None and refined.mask_quality is not None
    spans = (
        ops.take(batch.outlines.spans, matched) * (valid & (batch.counts > 0)[:, None])[..., None]
    )
    has_mask, is_found = spans[..., 1] > spans[..., 0], box_iou > 0.3
    drawn = ops.rasterize(
        batch.outlines, spans.flatten(0, 1), refined.windows.flatten(0, 1), 2 * BINS
    )
    targets = F.avg_pool2d(drawn[:, None].float(), 2).reshape(refined.masks.shape).flatten(2)

    logits = refined.masks.flatten(2)
    chances, inside = logits.sigmoid(), (logits > 0).float()
    errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(2)
    dice = 1 - (2 * (chances * targets).sum(2) + 1) / ((chances + targets).sum(2) + 1)
    overlap = (inside * targets).sum(2)
    iou = overlap / ((inside + targets).sum(2) - overlap + 1) * is_found
    quality_errors = _quality_errors(refined.mask_quality, iou)
    return {
        "loss_refine_mask": 2 * ops.masked_mean(errors + dice, near & has_mask),
        "loss_refine_mask_iou": ops.masked_mean(quality_errors, valid & (has_mask | ~is_found)),
    }


@add_check
def _check(cfg: CfgNode) -> Iterator[str]:
    limits = {
        "OBJECTS": POSITIVE,
        "PASSES_TEST": one_of(1, 2),
        "PROPOSALS": Limit(f"from 1 to {CANDIDATES}", lambda count: 0 < count <= CANDIDATES),
    }
    yield from violations(cfg, limits, "MODEL.REFINER")
