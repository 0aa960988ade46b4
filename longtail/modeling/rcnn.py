"""Faster and Mask R-CNN on padded batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, detector_postprocess
from detectron2.structures import Instances, PolygonMasks
from torch import Tensor, nn

from longtail import ops
from longtail.batch import Batch, Sample, collate
from longtail.classes import Classes
from longtail.modeling.backbone import build_backbone
from longtail.modeling.predictor import Detections, classes_or_count
from longtail.modeling.roi_heads import BatchedROIHeads
from longtail.modeling.rpn import BatchedRPN
from longtail.ops.outlines import bitmap_edges, polygon_edges

# The parameters that each loss trains besides the backbone's, by the start of their names.
_TRAINED_BY = {
    "rpn_cls": ("proposal_generator.rpn_head.conv", "proposal_generator.rpn_head.objectness"),
    "rpn_loc": ("proposal_generator.rpn_head.conv", "proposal_generator.rpn_head.anchor_deltas"),
    "cls": ("roi_heads.box_head", "roi_heads.box_predictor.cls_score"),
    "box_reg": ("roi_heads.box_head", "roi_heads.box_predictor.bbox_pred"),
    "mask": ("roi_heads.mask_head",),
}


@META_ARCH_REGISTRY.register()
class LongTailRCNN(nn.Module):
    """`GeneralizedRCNN`'s mathematics, module tree and interface, with no loop over images."""

    pixel_mean: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        levels: Sequence[str],
        proposal_generator: BatchedRPN,
        roi_heads: BatchedROIHeads,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        loss_weights: Mapping[str, float],
    ) -> None:
        """`levels` are the backbone's outputs in use. Losses with no weight given are off."""
        super().__init__()
        self.backbone, self.levels = backbone, levels
        self.proposal_generator, self.roi_heads = proposal_generator, roi_heads
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std), persistent=False)
        self.finest = backbone.output_shape()[levels[0]].stride.bit_length() - 1
        self.loss_weights = loss_weights
        # What no loss trains is frozen, or weight decay would wear it away.
        trained = ("backbone", *(prefix for name in loss_weights for prefix in _TRAINED_BY[name]))
        for name, parameter in self.named_parameters():
            if not name.startswith(trained):
                parameter.requires_grad_(False)

    @classmethod
    def from_config(cls, cfg: CfgNode, classes: Classes | None = None) -> dict[str, Any]:
        backbone, rpn = build_backbone(cfg), cfg.MODEL.RPN
        shapes = backbone.output_shape()
        weights = {
            "rpn_cls": rpn.LOSS_WEIGHT,
            "rpn_loc": rpn.LOSS_WEIGHT * rpn.BBOX_REG_LOSS_WEIGHT,
        }
        active = [name for name in cfg.MODEL.LOSSES if name != "mask" or cfg.MODEL.MASK_ON]
        return {
            "backbone": backbone,
            "levels": rpn.IN_FEATURES,
            "proposal_generator": BatchedRPN(cfg, shapes),
            "roi_heads": BatchedROIHeads(cfg, shapes, classes_or_count(cfg, classes)),
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "loss_weights": {name: weights.get(name, 1.0) for name in active},
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def forward(
        self, inputs: Batch | list[dict[str, Any]]
    ) -> dict[str, Tensor] | list[dict[str, Instances]]:
        """Losses in training and detections otherwise, for detectron2's usual list of dicts.

        Training also takes a `Batch`, which is what this project's loader makes.
        """
        if isinstance(inputs, Batch):
            return self.losses(inputs)
        samples = [_as_sample(record) for record in inputs]
        batch = collate(samples, self.backbone.size_divisibility).to(self.device)
        if self.training:
            return self.losses(batch)
        found, outputs = self.detect(batch.images, batch.sizes), []
        for i, record in enumerate(inputs):
            height, width = record["image"].shape[1:]
            instances = found.instances(i, (height, width))
            size = record.get("height", height), record.get("width", width)
            outputs.append({"instances": detector_postprocess(instances, *size)})
        return outputs

    def normalize(self, images: Tensor, sizes: Tensor) -> Tensor:
        """The backbone's channels-last input, with zeros for padding."""
        y, x = (torch.arange(side, device=images.device) for side in images.shape[1:3])
        inside = (y[:, None] < sizes[:, 0, None, None]) & (x < sizes[:, 1, None, None])
        normalized = (images - self.pixel_mean) / self.pixel_std * inside[..., None]
        return normalized.permute(0, 3, 1, 2)

    def features(self, images: Tensor, sizes: Tensor) -> tuple[list[Tensor], ops.Pyramid]:
        outputs = self.backbone(self.normalize(images, sizes))
        maps = [outputs[name] for name in self.levels]
        grids = tuple((level.shape[2], level.shape[3]) for level in maps)
        return maps, ops.Pyramid(ops.Pyramid.flatten(maps), grids, self.finest)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        rpn, heads = self.proposal_generator, self.roi_heads
        maps, pyramid = self.features(batch.images, batch.sizes)
        anchors = rpn.anchors(maps)
        anchor_samples = rpn.sample(pyramid, anchors, batch)
        targets, matched = heads.sample(rpn.propose(maps, anchors, batch.sizes), batch)
        del maps

        box_regions, rows = heads.box_pooler.regions(targets.boxes, targets.valid)
        masks = heads.mask_targets(targets, matched, batch) if "mask" in self.loss_weights else None
        regions = [box_regions, masks.regions] if masks else [box_regions]
        *pooled, patches = ops.read_pyramid(pyramid, regions, anchor_samples.patch)

        losses = rpn.losses(patches, anchor_samples) | heads.box_losses(pooled[0], rows, targets)
        if masks and heads.mask_head:
            losses["loss_mask"] = heads.mask_head.loss(
                pooled[1], masks.classes, masks.masks, masks.regions.valid
            )
        return {
            f"loss_{name}": losses[f"loss_{name}"] * weight
            for name, weight in self.loss_weights.items()
        }

    @torch.no_grad()
    def detect(self, images: Tensor, sizes: Tensor) -> Detections:
        """Detections in the pixels of `images` [B, H, W, 3], whose true `sizes` are [B, 2]."""
        maps, pyramid = self.features(images, sizes)
        rpn = self.proposal_generator
        return self.roi_heads.detect(pyramid, rpn.propose(maps, rpn.anchors(maps), sizes), sizes)


def _as_sample(record: dict[str, Any]) -> Sample:
    image = record["image"].permute(1, 2, 0).cpu().numpy()
    if "instances" not in record:
        return Sample(image)
    objects = record["instances"].to("cpu")
    masks = objects.gt_masks if objects.has("gt_masks") else None
    if isinstance(masks, PolygonMasks):
        edges = [polygon_edges(polygons) for polygons in masks.polygons]
    else:
        edges = [] if masks is None else [bitmap_edges(mask) for mask in masks.tensor.numpy()]
    return Sample(image, objects.gt_boxes.tensor.numpy(), objects.gt_classes.numpy(), edges)
