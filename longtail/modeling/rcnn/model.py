"""Faster, Mask and Cascade R-CNN on padded batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, detector_postprocess
from detectron2.structures import Instances, PolygonMasks
from torch import Tensor, nn

from longtail import ops
from longtail.modeling.backbones.fpn import build_backbone
from longtail.modeling.rcnn.cascade import BatchedCascadeHeads
from longtail.modeling.rcnn.predictor import classes_or_count
from longtail.modeling.rcnn.roi_heads import BatchedROIHeads
from longtail.modeling.rcnn.rpn import BatchedRPN
from longtail.modeling.rcnn.selection import Detections
from longtail.mosaicos.joint_training import DomainClassifier, SelfTraining
from longtail.ops.outlines import bitmap_edges, polygon_edges
from longtail.structures.batch import Batch, Sample, collate
from longtail.structures.classes import Classes

# What is in the names of the parameters that each loss trains, besides the backbone's.
_TRAINED_BY = {
    "rpn_cls": ("rpn_head.conv.", "objectness_logits."),
    "rpn_loc": ("rpn_head.conv.", "anchor_deltas."),
    "cls": ("box_head.", "cls_score."),
    "box_reg": ("box_head.", "bbox_pred."),
    "mask": ("mask_head.",),
}


@META_ARCH_REGISTRY.register()
class LongTailRCNN(nn.Module):
    """`GeneralizedRCNN`'s mathematics, module tree and interface, with no loop over images."""

    pixel_mean: Tensor
    pixel_std: Tensor
    progress: Tensor
    """The share of the stage that is done, which the trainer sets."""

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
        trainable: Sequence[str] = (),
        domain_classifier: DomainClassifier | None = None,
        self_training: SelfTraining | None = None,
        oracle: bool = False,
        rough_mosaics: bool = False,
    ) -> None:
        """
        Args:
            levels: the backbone's outputs that are in use.
            loss_weights: by the names of MODEL.LOSSES. A loss that is not given is off.
            trainable: if any are given, only parameters whose names contain one of these learn.
            oracle: whether inference takes each proposal's class from the batch's objects.
            rough_mosaics: whether mosaics train the box head's classification loss alone.
        """
        super().__init__()
        self.backbone, self.levels = backbone, levels
        self.proposal_generator, self.roi_heads = proposal_generator, roi_heads
        self.domain_classifier, self.self_training = domain_classifier, self_training
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std), persistent=False)
        self.register_buffer("progress", torch.zeros(()), persistent=False)
        self.finest = backbone.output_shape()[levels[0]].stride.bit_length() - 1
        self.loss_weights, self.oracle, self.rough_mosaics = loss_weights, oracle, rough_mosaics
        # What no loss trains is frozen, or weight decay would wear it away.
        trained = ["backbone.", "domain_classifier."]
        trained += [part for name in loss_weights for part in _TRAINED_BY[name]]
        for name, parameter in self.named_parameters():
            if not all(
                any(part in name for part in parts) for parts in (trained, trainable or [""])
            ):
                parameter.requires_grad_(False)

    @classmethod
    def from_config(cls, cfg: CfgNode, classes: Classes | None = None) -> dict[str, Any]:
        model, rpn, classes = cfg.MODEL, cfg.MODEL.RPN, classes_or_count(cfg, classes)
        backbone = build_backbone(cfg)
        shapes = backbone.output_shape()
        heads = (
            BatchedCascadeHeads if model.ROI_HEADS.NAME == "CascadeROIHeads" else BatchedROIHeads
        )
        weights = {
            "rpn_cls": rpn.LOSS_WEIGHT,
            "rpn_loc": rpn.LOSS_WEIGHT * rpn.BBOX_REG_LOSS_WEIGHT,
        }
        active = [name for name in model.LOSSES if name != "mask" or model.MASK_ON]
        arguments = {
            "backbone": backbone,
            "levels": rpn.IN_FEATURES,
            "proposal_generator": BatchedRPN(cfg, shapes, len(classes)),
            "roi_heads": heads(cfg, shapes, classes),
            "pixel_mean": model.PIXEL_MEAN,
            "pixel_std": model.PIXEL_STD,
            "loss_weights": {name: weights.get(name, 1.0) for name in active},
            "trainable": model.TRAINABLE,
            "rough_mosaics": cfg.INPUT.MOSAIC.TEACH == "classifier",
            "oracle": cfg.TEST.ORACLE_CLASSES,
        }
        if (node := model.ADVERSARIAL).ENABLED:
            channels = model.FPN.OUT_CHANNELS
            arguments["domain_classifier"] = DomainClassifier(
                channels, node.CONV_DIM, node.WEIGHT, node.RAMP
            )
        if (node := model.SELF_TRAINING).ENABLED:
            arguments["self_training"] = SelfTraining(node.WEIGHT, node.DECAY)
        return arguments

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
        found, outputs = self.detect(batch), []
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
        if self.rough_mosaics:
            anchor_samples = anchor_samples.of_images(~batch.is_mosaic)
            targets = targets._replace(is_rough=batch.is_mosaic)

        boxes = heads.box_pooler.regions(targets.boxes, targets.valid)
        masks = heads.mask_targets(targets, matched, batch) if "mask" in self.loss_weights else None
        regions = [boxes, masks.regions] if masks else [boxes]
        *pooled, patches = ops.read_pyramid(pyramid, regions, anchor_samples.patch)

        every = rpn.losses(patches, anchor_samples)
        every |= heads.box_losses(pooled[0], boxes, targets, pyramid, batch)
        if masks and heads.mask_head:
            every["loss_mask"] = heads.mask_head.loss(
                pooled[1], masks.classes, masks.masks, masks.regions.valid
            )
        losses = {
            key: loss * weight
            for name, weight in self.loss_weights.items()
            for key, loss in every.items()
            if key.startswith(f"loss_{name}")  # a cascade has one for each stage
        }
        if self.domain_classifier:
            losses["loss_domain"] = self.domain_classifier(
                maps, self.finest, batch.sizes, batch.is_mosaic, self.progress
            )
        if self.self_training:
            scale = self.self_training(sum(losses.values()), batch.is_mosaic[0])
            losses = {key: loss * scale for key, loss in losses.items()}
        return losses

    @torch.no_grad()
    def detect(
        self, batch: Batch, floors: Tensor | None = None, masks: bool = True, least_score: float = 0
    ) -> Detections:
        """Detections in the pixels of the batch's images.

        With `floors` [B, classes] there is no cap: all that score at least their floor are kept.
        """
        rpn, heads = self.proposal_generator, self.roi_heads
        maps, pyramid = self.features(batch.images, batch.sizes)
        proposals = rpn.propose(maps, rpn.anchors(maps), batch.sizes)
        x, boxes, scores = heads.score(pyramid, proposals, batch.sizes)
        if self.oracle:
            scores = heads.oracle_scores(proposals, batch)
        scores.masked_fill_(~proposals.valid[..., None], -1)
        found = heads.last_predictor.detect(x, boxes, scores, batch.sizes, floors)
        found = found._replace(valid=found.valid & (found.scores >= least_score))
        return heads.with_masks(pyramid, found) if masks else found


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
