"""The refiner as the R-CNN's last box stage. Shapes: B images, N RoIs in each, C classes."""

from collections.abc import Callable, Sequence

import torch
from detectron2.config import CfgNode
from torch import Tensor

from longtail import ops
from longtail.modeling.interface import Losses
from longtail.modeling.rcnn.rpn import Proposals
from longtail.modeling.refiner import Refiner, Views, select
from longtail.modeling.refiner.refiner import CANDIDATES
from longtail.structures.batch import Batch
from longtail.structures.classes import Classes
from longtail.structures.detections import Detections

_TOKEN_LEVEL = 4
_DISTINCT = 0.7  # the IoU up to which two boxes are both worth refining
_GRADIENT_SCALE = 0.1  # its losses are several times the other heads', which share its features


class PyramidRefiner(Refiner):
    """Reads the pyramid's finest level, and the one of stride 16."""

    def __init__(self, cfg: CfgNode, classes: Classes, channels: int) -> None:
        super().__init__(cfg, classes, channels, 1, channels, masks=False)
        self.min_score = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
        self.cap = cfg.TEST.DETECTIONS_PER_IMAGE

    def views_of(self, pixels: Tensor, sizes: Tensor, maps: Sequence[Tensor], finest: int) -> Views:
        level = min(max(_TOKEN_LEVEL - finest, 0), len(maps) - 1)
        fine, coarse = maps[0], maps[level]
        if self.training:
            fine, coarse = (ops.scale_gradient(x, _GRADIENT_SCALE) for x in (fine, coarse))
        tokens = coarse.permute(0, 2, 3, 1)[:, :, :, None]
        return self.views(pixels, sizes, (fine, 2**finest), (tokens, 2 ** (finest + level)))

    def proposal_losses(self, views: Views, proposals: Proposals, batch: Batch) -> Losses:
        """Made-up boxes are too loose to teach it."""
        scores = torch.where(proposals.valid, proposals.logits.float().sigmoid(), -1)
        best, valid = ops.distinct_best(proposals.boxes, scores, CANDIDATES, _DISTINCT, CANDIDATES)
        boxes = torch.where(valid[..., None], ops.take(proposals.boxes, best), 0)
        batch = batch._replace(localizes=batch.localizes & ~batch.is_pseudo)
        return self.losses(views, boxes, scores.gather(1, best) * valid, batch)

    def detect(
        self,
        views: Views,
        boxes: Tensor,
        scores: Tensor,
        classify: Callable[[Tensor, Tensor, Tensor], Tensor],
        floors: Tensor | None = None,
    ) -> Detections:
        """From each RoI's box [B, N, 4] and score [B, N] for its best class, or -1 for padding.

        `classify` scores [B, R, C] refined boxes, given also their RoIs and which are in use.
        """
        rois, valid = ops.distinct_best(boxes, scores, 4 * self.cap, _DISTINCT, self.cap)
        starts, merit = ops.take(boxes, rois), scores.gather(1, rois).clamp(min=0)
        refined, source, valid = self.refine(views, starts, merit, valid, self.cap)
        rois = rois.gather(1, source)
        scores = classify(refined.boxes, rois, valid) * (refined.confidence() * valid)[..., None]
        found = select(refined.boxes, scores, self.min_score, self.cap, floors)
        return found._replace(proposal=rois.gather(1, found.proposal))
