"""Faster, Mask and Cascade R-CNN on padded batches."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, detector_postprocess
from detectron2.structures import Instances
from torch import Tensor

from longtail import ops
from longtail.config import add_keys
from longtail.errors import UserError
from longtail.modeling.backbones import build_backbone
from longtail.modeling.convolutions import use_winograd
from longtail.modeling.interface import DetectionModel, Losses
from longtail.modeling.layout import to_channels_last
from longtail.modeling.losses.hooks import LOSS_HOOK_REGISTRY, ForwardPass, LossHook
from longtail.modeling.rcnn.checks import LOSSES
from longtail.modeling.rcnn.components import roi_heads_class, rpn_class
from longtail.modeling.rcnn.predictor import classes_or_count
from longtail.modeling.rcnn.refining import PyramidRefiner
from longtail.modeling.rcnn.roi_heads import BatchedROIHeads
from longtail.modeling.rcnn.rpn import BatchedRPN
from longtail.modeling.refiner import Views
from longtail.structures.batch import Batch, collate
from longtail.structures.classes import Classes
from longtail.structures.detections import Detections
from longtail.structures.records import sample_from_record

add_keys({"MODEL.LOSSES": LOSSES, "TEST.ORACLE_CLASSES": False})

# What is in the names of the parameters that each loss trains, besides the backbone's.
_TRAINED_BY = {
    "rpn_cls": ("rpn_head.conv.", "objectness_logits."),
    "rpn_loc": ("rpn_head.conv.", "anchor_deltas."),
    "cls": ("box_head.", "cls_score."),
    "box_reg": ("box_head.", "bbox_pred.", "refiner."),
    "mask": ("mask_head.",),
}


@META_ARCH_REGISTRY.register()
class LongTailRCNN(DetectionModel):
    """`GeneralizedRCNN`'s mathematics, module tree and interface, with no loop over images."""

    has_fast_path = True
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
        trainable: Sequence[str] = (),
        loss_hooks: Sequence[LossHook] = (),
        refiner: PyramidRefiner | None = None,
        oracle: bool = False,
    ) -> None:
        """
        Args:
            levels: the backbone's outputs that are in use.
            loss_weights: by the names of MODEL.LOSSES. A loss that is not given is off.
            trainable: if any are given, only parameters whose names contain one of these learn.
            oracle: whether inference takes each proposal's class from the batch's objects.
        """
        super().__init__()
        self.backbone, self.levels = backbone, levels
        self.proposal_generator, self.roi_heads = proposal_generator, roi_heads
        self.refiner, self.loss_hooks = refiner, loss_hooks
        for hook in loss_hooks:
            self.add_module(hook.attribute, hook)
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std), persistent=False)
        self.finest = backbone.output_shape()[levels[0]].stride.bit_length() - 1
        self.loss_weights, self.oracle = loss_weights, oracle
        # What no loss trains is frozen, or weight decay would wear it away.
        for name, parameter in self.named_parameters():
            trainers = {
                loss for loss, parts in _TRAINED_BY.items() if any(p in name for p in parts)
            }
            if trainers and trainers.isdisjoint(loss_weights):
                parameter.requires_grad_(False)
        self.train_only(trainable)
        use_winograd(self)

    @classmethod
    def from_config(cls, cfg: CfgNode, classes: Classes | None = None) -> dict[str, Any]:
        model, rpn, classes = cfg.MODEL, cfg.MODEL.RPN, classes_or_count(cfg, classes)
        backbone = build_backbone(cfg)
        shapes = backbone.output_shape()
        _check_levels(shapes, rpn.IN_FEATURES)
        weights = {
            "rpn_cls": rpn.LOSS_WEIGHT,
            "rpn_loc": rpn.LOSS_WEIGHT * rpn.BBOX_REG_LOSS_WEIGHT,
        }
        active = [name for name in model.LOSSES if name != "mask" or model.MASK_ON]
        arguments = {
            "backbone": backbone,
            "levels": rpn.IN_FEATURES,
            "proposal_generator": rpn_class(cfg)(cfg, shapes, classes),
            "roi_heads": roi_heads_class(cfg)(cfg, shapes, classes),
            "pixel_mean": model.PIXEL_MEAN,
            "pixel_std": model.PIXEL_STD,
            "loss_weights": {name: weights.get(name, 1.0) for name in active},
            "trainable": model.TRAINABLE,
            "oracle": cfg.TEST.ORACLE_CLASSES,
        }
        channels = shapes[rpn.IN_FEATURES[0]].channels
        if model.REFINER.ENABLED:
            arguments["refiner"] = PyramidRefiner(cfg, classes, channels)
        hooks = (kind.from_config(cfg, channels) for _, kind in LOSS_HOOK_REGISTRY)
        return arguments | {"loss_hooks": [hook for hook in hooks if hook is not None]}

    @property
    def size_divisibility(self) -> int:
        return self.backbone.size_divisibility or 1

    def place(self, device: torch.device) -> Self:
        to_channels_last(self)
        return self.to(device)

    def take_metrics(self) -> dict[str, float]:
        rpn, box_head = self.proposal_generator, self.roi_heads.last_predictor
        return rpn.box_loss.take_means("rpn_loc") | box_head.box_loss.take_means("box_reg")

    def forward(
        self, inputs: Batch | list[dict[str, Any]]
    ) -> dict[str, Tensor] | list[dict[str, Instances]]:
        """Losses in training and detections otherwise, for detectron2's usual list of dicts.

        Training also takes a `Batch`, which is what this project's loader makes.
        """
        if isinstance(inputs, Batch):
            return self.losses(inputs)
        samples = [sample_from_record(record) for record in inputs]
        batch = collate(samples, self.size_divisibility).to(self.device)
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
        return ops.normalize(images, sizes, self.pixel_mean, self.pixel_std)

    def features(self, images: Tensor, sizes: Tensor) -> tuple[list[Tensor], ops.Pyramid]:
        outputs = self.backbone(self.normalize(images, sizes))
        maps = [outputs[name] for name in self.levels]
        grids = tuple((level.shape[2], level.shape[3]) for level in maps)
        return maps, ops.Pyramid(ops.Pyramid.flatten(maps), grids, self.finest)

    def losses(self, batch: Batch) -> Losses:
        rpn, heads = self.proposal_generator, self.roi_heads
        maps, pyramid = self.features(batch.images, batch.sizes)
        anchors = rpn.anchors(maps)
        anchor_samples = rpn.sample(pyramid, anchors, batch).of_images(batch.localizes)
        proposals = rpn.propose(maps, anchors, batch)
        targets, matched = heads.sample(proposals, batch)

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
        # Heads from outside may have losses of their own.
        usual = tuple(f"loss_{name}" for name in LOSSES)
        losses |= {key: loss for key, loss in every.items() if not key.startswith(usual)}
        if self.refiner and any(weight.requires_grad for weight in self.refiner.parameters()):
            losses |= self.refiner.proposal_losses(self._views(maps, batch), proposals, batch)
        for hook in self.loss_hooks:
            losses = hook.adjust(losses, ForwardPass(batch, maps, self.finest, self.progress))
        return losses

    @torch.no_grad()
    def detect(
        self, batch: Batch, floors: Tensor | None = None, masks: bool = True, min_score: float = 0
    ) -> Detections:
        """Detections in the pixels of the batch's images.

        With `floors` [B, classes] there is no cap: all that score at least their floor are kept.
        """
        rpn, heads = self.proposal_generator, self.roi_heads
        maps, pyramid = self.features(batch.images, batch.sizes)
        proposals = rpn.propose(maps, rpn.anchors(maps), batch)
        x, boxes, scores = heads.score(pyramid, proposals, batch.sizes)
        if self.oracle:
            scores = heads.oracle_scores(proposals, batch)
        scores.masked_fill_(~proposals.valid[..., None], -1)
        if self.refiner:

            def classify(refined: Tensor, rois: Tensor, valid: Tensor) -> Tensor:
                again = proposals._replace(
                    boxes=refined, logits=proposals.logits.gather(1, rois), valid=valid
                )
                if self.oracle:
                    return heads.oracle_scores(again, batch).clamp(min=0)
                return heads.score(pyramid, again, batch.sizes).scores

            best, classes = scores.max(2)
            starts = heads.last_predictor.move(x, boxes, classes, batch.sizes)
            found = self.refiner.detect(self._views(maps, batch), starts, best, classify, floors)
        else:
            found = heads.last_predictor.detect(x, boxes, scores, batch.sizes, floors)
        found = found._replace(valid=found.valid & (found.scores >= min_score))
        return heads.with_masks(pyramid, found) if masks else found

    def _views(self, maps: list[Tensor], batch: Batch) -> Views:
        assert self.refiner
        pixels = ops.normalize(batch.images, batch.sizes, self.pixel_mean, self.pixel_std)
        return self.refiner.views_of(pixels, batch.sizes, maps, self.finest)


def _check_levels(shapes: Mapping[str, ShapeSpec], names: Sequence[str]) -> None:
    """The levels are pooled as one tensor."""
    if unknown := [name for name in names if name not in shapes]:
        raise UserError(f"MODEL.RPN.IN_FEATURES has {unknown}, and the backbone {list(shapes)}.")
    first = shapes[names[0]]
    finest = first.stride.bit_length() - 1
    for level, name in enumerate(names, finest):
        if (shapes[name].stride, shapes[name].channels) != (2**level, first.channels):
            raise UserError(
                "MODEL.RPN.IN_FEATURES must have equal numbers of channels, and strides that are "
                f"consecutive powers of two. {name} does not."
            )
