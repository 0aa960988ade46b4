"""Cascade R-CNN with class-specific regression, so that sharing acts in every stage.

A stage hands on the box of the RoI's own class if training has matched it to an object, and
otherwise the box of its best-scoring class.
"""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor, nn

from longtail import ops
from longtail.modeling.rcnn.predictor import BoxPredictor, BoxTargets
from longtail.modeling.rcnn.roi_heads import BatchedROIHeads, build_box_head
from longtail.structures.batch import Batch
from longtail.structures.classes import Classes


class BatchedCascadeHeads(BatchedROIHeads):
    """`box_head` and `box_predictor` are lists, with one for each of `stage_ious`."""

    @configurable
    def __init__(self, *, stage_ious: Sequence[float], **arguments: Any) -> None:
        super().__init__(**arguments)
        self.stage_ious = stage_ious

    @classmethod
    def box_layers(cls, cfg: CfgNode, pooled: ShapeSpec, classes: Classes) -> dict[str, Any]:
        cascade = cfg.MODEL.ROI_BOX_CASCADE_HEAD
        heads = [build_box_head(cfg, pooled) for _ in cascade.IOUS]
        predictors = [
            BoxPredictor(cfg, head.output_shape, classes, transform=Box2BoxTransform(weights))
            for head, weights in zip(heads, cascade.BBOX_REG_WEIGHTS, strict=True)
        ]
        layers = {"box_head": nn.ModuleList(heads), "box_predictor": nn.ModuleList(predictors)}
        return layers | {"stage_ious": cascade.IOUS}

    @property
    def box_stages(self) -> list[tuple[nn.Module, BoxPredictor]]:
        return list(zip(self.box_head, self.box_predictor, strict=True))

    def box_losses(
        self,
        pooled: Tensor,
        regions: ops.Regions,
        targets: BoxTargets,
        pyramid: ops.Pyramid,
        batch: Batch,
    ) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        stages = len(self.stage_ious)
        for stage, (head, predictor) in enumerate(self.box_stages):
            # The heads each learn at the full rate, and the features from the mean of them.
            x = regions.spread(head(ops.scale_gradient(pooled, 1 / stages)).flatten(1))
            own = predictor.batch_losses(x, targets)
            losses |= {f"{name}_stage{stage}": loss for name, loss in own.items()}
            if stage + 1 < stages:
                targets = self._next_targets(
                    predictor, x, targets, batch, self.stage_ious[stage + 1]
                )
                regions = self.box_pooler.regions(targets.boxes, targets.valid)
                (pooled,) = ops.read_pyramid(pyramid, [regions])
        return losses

    @torch.no_grad()
    def _next_targets(
        self, predictor: BoxPredictor, x: Tensor, targets: BoxTargets, batch: Batch, iou: float
    ) -> BoxTargets:
        guess = predictor.scores(x).argmax(-1)
        classes = torch.where(targets.labels < self.num_classes, targets.labels, guess)
        boxes = predictor.move(x, targets.boxes, classes, batch.sizes)
        valid = targets.valid & (boxes[..., 2:] > boxes[..., :2]).all(-1)
        overlap, matched, _ = ops.match(boxes, batch.boxes, batch.counts)
        positive = valid & (overlap >= iou)
        labels = torch.where(positive, batch.classes.gather(1, matched), self.num_classes)
        objects = ops.take(batch.boxes, matched)
        return targets._replace(boxes=boxes, objects=objects, labels=labels, valid=valid)
