"""The second stage: sampling regions, and the box and mask heads over a whole batch at once."""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_box_head
from torch import Tensor, nn

from longtail import ops
from longtail.batch import Batch
from longtail.classes import Classes
from longtail.modeling.mask_head import MaskHead
from longtail.modeling.predictor import BoxPredictor, BoxTargets, Detections
from longtail.modeling.rpn import Proposals


class MaskTargets(NamedTuple):
    regions: ops.Regions
    classes: Tensor  # [R]
    masks: Tensor  # [R, M, M]


class BatchedROIHeads(nn.Module):
    @configurable
    def __init__(
        self,
        *,
        box_pooler: ops.Pooler,
        box_head: nn.Module,
        box_predictor: BoxPredictor,
        mask_pooler: ops.Pooler,
        mask_head: MaskHead | None,
        iou_threshold: float,
        samples_per_image: int,
        positive_fraction: float,
        append_objects: bool,
    ) -> None:
        super().__init__()
        self.box_pooler, self.box_head, self.box_predictor = box_pooler, box_head, box_predictor
        self.mask_pooler, self.mask_head = mask_pooler, mask_head
        self.iou_threshold, self.append_objects = iou_threshold, append_objects
        self.samples_per_image = samples_per_image
        self.most_positive = int(samples_per_image * positive_fraction)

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
        box_head = build_box_head(cfg, ShapeSpec(channels=channels, height=side, width=side))
        return {
            "box_pooler": box_pooler,
            "box_head": box_head,
            "box_predictor": BoxPredictor(cfg, box_head.output_shape, classes),
            "mask_pooler": mask_pooler,
            "mask_head": MaskHead(cfg, channels, classes) if cfg.MODEL.MASK_ON else None,
            "iou_threshold": heads.IOU_THRESHOLDS[0],
            "samples_per_image": heads.BATCH_SIZE_PER_IMAGE,
            "positive_fraction": heads.POSITIVE_FRACTION,
            "append_objects": heads.PROPOSAL_APPEND_GT,
        }

    @torch.no_grad()
    def sample(self, proposals: Proposals, batch: Batch) -> tuple[BoxTargets, Tensor]:
        """The regions to train on, and the object [B, M] of each that can be positive."""
        boxes, real = proposals
        if self.append_objects:
            slots = torch.arange(batch.boxes.shape[1], device=boxes.device)
            boxes = torch.cat([boxes, batch.boxes], 1)
            real = torch.cat([real, slots < batch.counts[:, None]], 1)
        iou, matched, _ = ops.match(boxes, batch.boxes, batch.counts)
        hit = iou >= self.iou_threshold
        index, positive, valid = ops.sample(
            real & hit, real & ~hit, self.samples_per_image, self.most_positive
        )
        matched = matched.gather(1, index)
        background = self.box_predictor.num_classes
        labels = torch.where(positive, batch.classes.gather(1, matched), background)
        matched = matched[:, : self.most_positive]
        objects = ops.take(batch.boxes, matched)
        return BoxTargets(ops.take(boxes, index), objects, labels, valid), matched

    @torch.no_grad()
    def mask_targets(self, targets: BoxTargets, matched: Tensor, batch: Batch) -> MaskTargets:
        """For the positive regions whose object has a mask."""
        boxes, labels = (part[:, : matched.shape[1]] for part in (targets.boxes, targets.labels))
        spans = ops.take(batch.outlines.spans, matched)
        valid = (labels < self.box_predictor.num_classes) & (spans[..., 1] > spans[..., 0])
        regions, rows = self.mask_pooler.regions(boxes, valid)
        spans = (spans * valid[..., None]).flatten(0, 1)[rows]
        masks = ops.rasterize(batch.outlines, spans, regions.boxes, 2 * regions.size)
        return MaskTargets(regions, (labels * valid).flatten()[rows], masks)

    def box_features(self, pooled: Tensor, rows: Tensor, valid: Tensor) -> Tensor:
        """[B, N, D] from what was pooled for `rows`, flat indices into `valid` [B, N]."""
        x = self.box_head(pooled).flatten(1)
        return (
            x.new_zeros(valid.numel(), x.shape[1]).index_copy(0, rows, x).unflatten(0, valid.shape)
        )

    def box_losses(self, pooled: Tensor, rows: Tensor, targets: BoxTargets) -> dict[str, Tensor]:
        x = self.box_features(pooled, rows, targets.valid)
        return self.box_predictor.batch_losses(x, targets)

    def detect(self, pyramid: ops.Pyramid, proposals: Proposals, sizes: Tensor) -> Detections:
        regions, rows = self.box_pooler.regions(*proposals)
        (pooled,) = ops.read_pyramid(pyramid, [regions])
        x = self.box_features(pooled, rows, proposals.valid)
        found = self.box_predictor.detect(x, proposals, sizes)
        if self.mask_head is None:
            return found
        regions, rows = self.mask_pooler.regions(found.boxes, found.valid)
        (pooled,) = ops.read_pyramid(pyramid, [regions])
        used = self.mask_head(pooled, found.classes.flatten()[rows]).sigmoid()
        masks = used.new_zeros(found.valid.numel(), *used.shape[1:]).index_copy_(0, rows, used)
        return found._replace(masks=masks.unflatten(0, found.valid.shape))
