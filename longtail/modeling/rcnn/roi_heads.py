"""The second stage: sampling RoIs, and the box and mask heads over a whole batch at once.

Shapes: B images, N RoIs an image, of which the first M can be positive, and R in use in all.
"""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from torch import Tensor, nn

from longtail import ops
from longtail.modeling.layout import keep_contiguous
from longtail.modeling.rcnn.mask_head import MaskHead
from longtail.modeling.rcnn.predictor import BoxPredictor, BoxTargets
from longtail.modeling.rcnn.rpn import Proposals
from longtail.structures.batch import Batch
from longtail.structures.classes import Classes
from longtail.structures.detections import Detections

_MASKS_AT_ONCE, _MASKS_AT_ONCE_ON_CPU = 4096, 128  # a CPU is fastest within its caches


class MaskTargets(NamedTuple):
    regions: ops.Regions
    classes: Tensor  # [R]
    masks: Tensor  # [R, side, side]


class Scored(NamedTuple):
    """RoIs as the last box predictor takes them."""

    features: Tensor  # [B, N, D]
    boxes: Tensor  # [B, N, 4]
    scores: Tensor  # [B, N, C]


def build_box_head(cfg: CfgNode, pooled: ShapeSpec) -> Any:
    head = ROI_BOX_HEAD_REGISTRY.get(cfg.MODEL.ROI_BOX_HEAD.NAME)(cfg, pooled)
    return head if type(head) is FastRCNNConvFCHead else keep_contiguous(head)


class BatchedROIHeads(nn.Module):
    box_head: Any
    box_predictor: Any

    @configurable
    def __init__(
        self,
        *,
        num_classes: int,
        box_pooler: ops.Pooler,
        box_head: nn.Module,
        box_predictor: nn.Module,
        mask_pooler: ops.Pooler,
        mask_head: MaskHead | None,
        iou_threshold: float,
        samples_per_image: int,
        positive_fraction: float,
        append_ground_truth: bool,
    ) -> None:
        super().__init__()
        self.box_pooler, self.box_head, self.box_predictor = box_pooler, box_head, box_predictor
        self.mask_pooler, self.mask_head = mask_pooler, mask_head
        self.iou_threshold, self.append_ground_truth = iou_threshold, append_ground_truth
        self.num_classes, self.samples_per_image = num_classes, samples_per_image
        self.max_positive = int(samples_per_image * positive_fraction)

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec], classes: Classes
    ) -> dict[str, Any]:
        heads = cfg.MODEL.ROI_HEADS
        levels = [input_shape[name] for name in heads.IN_FEATURES]
        finest, coarsest = (levels[i].stride.bit_length() - 1 for i in (0, -1))
        box_pooler, mask_pooler = (
            ops.Pooler(head.POOLER_RESOLUTION, head.POOLER_SAMPLING_RATIO, finest, coarsest)
            for head in (cfg.MODEL.ROI_BOX_HEAD, cfg.MODEL.ROI_MASK_HEAD)
        )
        channels, side = levels[0].channels, box_pooler.size
        pooled = ShapeSpec(channels=channels, height=side, width=side)
        return cls.box_layers(cfg, pooled, classes) | {
            "num_classes": len(classes),
            "box_pooler": box_pooler,
            "mask_pooler": mask_pooler,
            "mask_head": MaskHead(cfg, channels, classes) if cfg.MODEL.MASK_ON else None,
            "iou_threshold": heads.IOU_THRESHOLDS[0],
            "samples_per_image": heads.BATCH_SIZE_PER_IMAGE,
            "positive_fraction": heads.POSITIVE_FRACTION,
            "append_ground_truth": heads.PROPOSAL_APPEND_GT,
        }

    @classmethod
    def box_layers(cls, cfg: CfgNode, pooled: ShapeSpec, classes: Classes) -> dict[str, Any]:
        head = build_box_head(cfg, pooled)
        return {"box_head": head, "box_predictor": BoxPredictor(cfg, head.output_shape, classes)}

    @property
    def box_stages(self) -> list[tuple[nn.Module, BoxPredictor]]:
        return [(self.box_head, self.box_predictor)]

    @property
    def last_predictor(self) -> BoxPredictor:
        return self.box_stages[-1][1]

    @torch.no_grad()
    def sample(self, proposals: Proposals, batch: Batch) -> tuple[BoxTargets, Tensor]:
        """The RoIs to train on, positives first, and the objects [B, M] of the first M."""
        boxes, real = proposals.boxes, proposals.valid
        if self.append_ground_truth:
            slots = torch.arange(batch.boxes.shape[1], device=boxes.device)
            boxes = torch.cat([boxes, batch.boxes], 1)
            real = torch.cat([real, slots < batch.counts[:, None]], 1)
        iou, matched, _ = ops.match(boxes, batch.boxes, batch.counts)
        hit = iou >= self.iou_threshold
        index, positive, valid = ops.sample(
            real & hit, real & ~hit, self.samples_per_image, self.max_positive
        )
        matched = matched.gather(1, index)
        labels = torch.where(positive, batch.classes.gather(1, matched), self.num_classes)
        matched = matched[:, : self.max_positive]
        objects = ops.take(batch.boxes, matched)
        rois = ops.take(boxes, index)
        return BoxTargets(rois, objects, labels, valid, batch.is_pseudo, batch.localizes), matched

    @torch.no_grad()
    def mask_targets(self, targets: BoxTargets, matched: Tensor, batch: Batch) -> MaskTargets:
        """For the positive RoIs whose object has a mask."""
        boxes, labels = (part[:, : matched.shape[1]] for part in (targets.boxes, targets.labels))
        spans = ops.take(batch.outlines.spans, matched)
        valid = (labels < self.num_classes) & (spans[..., 1] > spans[..., 0])
        valid &= batch.localizes[:, None]
        regions = self.mask_pooler.regions(boxes, valid)
        spans = regions.pick(spans * valid[..., None])
        masks = ops.rasterize(batch.outlines, spans, regions.boxes, 2 * regions.size)
        return MaskTargets(regions, regions.pick(labels * valid), masks)

    def box_losses(
        self,
        pooled: Tensor,
        regions: ops.Regions,
        targets: BoxTargets,
        pyramid: ops.Pyramid,
        batch: Batch,
    ) -> dict[str, Tensor]:
        """From the features `pooled` at `regions`, which are those of `targets`."""
        return self.box_predictor.batch_losses(
            regions.spread(self.box_head(pooled).flatten(1)), targets
        )

    def score(self, pyramid: ops.Pyramid, proposals: Proposals, sizes: Tensor) -> Scored:
        """The last box stage's RoIs, with the mean of all stages' scores."""
        boxes, scores = proposals.boxes, []
        for head, predictor in self.box_stages:
            regions = self.box_pooler.regions(boxes, proposals.valid)
            x = regions.spread(head(*ops.read_pyramid(pyramid, [regions])).flatten(1))
            scores.append(predictor.scores(x))
            if predictor is not self.last_predictor:
                boxes = predictor.move(x, boxes, scores[-1].argmax(-1), sizes)
        return Scored(x, boxes, torch.stack(scores).mean(0) if scores[1:] else scores[0])

    def oracle_scores(self, proposals: Proposals, batch: Batch) -> Tensor:
        """Each proposal that covers an object gets its class, and the RPN's confidence."""
        iou, matched, _ = ops.match(proposals.boxes, batch.boxes, batch.counts)
        confidence = torch.where(iou >= self.iou_threshold, proposals.logits.sigmoid(), -1)
        scores = confidence.new_full((*iou.shape, self.num_classes), -1)
        return scores.scatter_(
            2, batch.classes.gather(1, matched)[..., None], confidence[..., None]
        )

    def with_masks(self, pyramid: ops.Pyramid, found: Detections) -> Detections:
        if self.mask_head is None:
            return found
        regions = self.mask_pooler.regions(found.boxes, found.valid)
        classes, masks = regions.pick(found.classes), []
        most = _MASKS_AT_ONCE_ON_CPU if classes.is_cpu else _MASKS_AT_ONCE
        for part in (slice(start, start + most) for start in range(0, max(len(classes), 1), most)):
            (pooled,) = ops.read_pyramid(pyramid, [regions.only(part)])
            masks.append(self.mask_head(pooled, classes[part]).sigmoid())
        return found._replace(masks=regions.spread(torch.cat(masks)))
