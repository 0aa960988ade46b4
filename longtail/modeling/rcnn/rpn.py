"""The region proposal network, over a whole batch at once.

Only a few hundred anchors an image get a loss. So the head runs over the pyramid without
gradients, and again with them on the 3×3 patches under those anchors. The gradient is the same.

Shapes: B images, P pixels an image, A anchors a pixel, S sampled anchors an image.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_anchor_generator
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.proposal_generator.rpn import StandardRPNHead
from torch import Tensor, nn

from longtail import ops
from longtail.modeling.losses.boxes import BoxLoss
from longtail.structures.batch import Batch
from longtail.structures.classes import Classes


class Proposals(NamedTuple):
    boxes: Tensor  # [B, N, 4], best first
    logits: Tensor  # [B, N]
    valid: Tensor  # [B, N]


class AnchorSamples(NamedTuple):
    anchors: Tensor  # [B, S, 4]
    objects: Tensor  # [B, S, 4], the box of each anchor's object
    classes: Tensor  # [B, S], and its class
    kind: Tensor  # [B, S], which of its pixel's A anchors it is
    positive: Tensor  # [B, S]
    valid: Tensor  # [B, S]
    patch: Tensor  # [B, S, 9], the pixels under it
    on_map: Tensor  # [B, S, 9]

    def of_images(self, kept: Tensor) -> "AnchorSamples":
        """With no loss for the images where `kept` [B] is false."""
        rows = kept[:, None]
        return self._replace(positive=self.positive & rows, valid=self.valid & rows)


class BatchedRPN(nn.Module):
    @configurable
    def __init__(
        self,
        *,
        head: StandardRPNHead,
        anchor_generator: DefaultAnchorGenerator,
        transform: Box2BoxTransform,
        iou_thresholds: tuple[float, float],
        samples_per_image: int,
        positive_fraction: float,
        pre_nms_topk: dict[bool, int],
        post_nms_topk: dict[bool, int],
        nms_threshold: float,
        min_size: float,
        box_loss: BoxLoss,
    ) -> None:
        """The two `topk` arguments are keyed by whether the model is training."""
        super().__init__()
        self.rpn_head, self.anchor_generator, self.transform = head, anchor_generator, transform
        self.iou_thresholds = iou_thresholds
        self.samples_per_image, self.positive_fraction = samples_per_image, positive_fraction
        self.pre_nms_topk, self.post_nms_topk = pre_nms_topk, post_nms_topk
        self.nms_threshold, self.min_size = nms_threshold, min_size
        self.box_loss = box_loss
        self.anchors_per_pixel = anchor_generator.num_anchors[0]

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec], classes: Classes
    ) -> dict[str, Any]:
        rpn = cfg.MODEL.RPN
        levels = [input_shape[name] for name in rpn.IN_FEATURES]
        transform = Box2BoxTransform(rpn.BBOX_REG_WEIGHTS)
        return {
            "head": StandardRPNHead(cfg, levels),
            "anchor_generator": build_anchor_generator(cfg, levels),
            "transform": transform,
            "iou_thresholds": tuple(rpn.IOU_THRESHOLDS),
            "samples_per_image": rpn.BATCH_SIZE_PER_IMAGE,
            "positive_fraction": rpn.POSITIVE_FRACTION,
            "pre_nms_topk": {True: rpn.PRE_NMS_TOPK_TRAIN, False: rpn.PRE_NMS_TOPK_TEST},
            "post_nms_topk": {True: rpn.POST_NMS_TOPK_TRAIN, False: rpn.POST_NMS_TOPK_TEST},
            "nms_threshold": rpn.NMS_THRESH,
            "min_size": cfg.MODEL.PROPOSAL_GENERATOR.MIN_SIZE,
            "box_loss": BoxLoss(transform, rpn.BBOX_REG_LOSS_TYPE, rpn.SMOOTH_L1_BETA, classes),
        }

    def anchors(self, maps: list[Tensor]) -> Tensor:
        """[P × A, 4]"""
        return torch.cat(self.anchors_by_level(maps))

    def anchors_by_level(self, maps: list[Tensor]) -> list[Tensor]:
        """The generator's anchors. Its own `forward` lays them out on the host, in git main."""
        generator, found = self.anchor_generator, []
        for level, stride, cell in zip(
            maps, generator.strides, generator.cell_anchors, strict=True
        ):
            y, x = (
                (torch.arange(side, device=cell.device) + generator.offset) * stride
                for side in level.shape[2:]
            )
            y, x = torch.meshgrid(y, x, indexing="ij")
            found.append((torch.stack([x, y, x, y], -1)[:, :, None] + cell).reshape(-1, 4))
        return found

    @torch.no_grad()
    def dense(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Logits [B, P × A] and deltas [B, P × A, 4] of all anchors."""
        layers = (self.rpn_head.objectness_logits, self.rpn_head.anchor_deltas)
        count = self.anchors_per_pixel
        spare = -5 * count % 8  # one product for both, of a width that tensor cores accept
        weight = F.pad(torch.cat([layer.weight.flatten(1) for layer in layers]), (0, 0, 0, spare))
        bias = F.pad(torch.cat([layer.bias for layer in layers]), (0, spare))
        hidden = (self.rpn_head.conv(level).permute(0, 2, 3, 1).flatten(1, 2) for level in maps)
        out = torch.cat([F.linear(level, weight, bias) for level in hidden], 1)
        return out[..., :count].flatten(1), out[..., count : 5 * count].reshape(out.shape[0], -1, 4)

    @torch.no_grad()
    def propose(self, maps: list[Tensor], anchors: Tensor, batch: Batch) -> Proposals:
        """Each level's best anchors, moved, suppressed within the level, and then ranked."""
        logits, deltas = self.dense(maps)
        lengths = [self.anchors_per_pixel * level.shape[2] * level.shape[3] for level in maps]
        topk = min(self.pre_nms_topk[self.training], max(lengths))
        level_scores, level_index, start = [], [], 0
        for level in logits.split(lengths, 1):
            best, where = level.topk(min(topk, level.shape[1]))
            padding = (0, topk - best.shape[1])
            level_scores.append(F.pad(best.float(), padding, value=-torch.inf))
            level_index.append(F.pad(where + start, padding))
            start += level.shape[1]
        scores, index = torch.cat(level_scores, 1), torch.cat(level_index, 1)

        moves = ops.take(deltas, index).flatten(0, 1)
        boxes = self.transform.apply_deltas(moves, anchors[index.flatten()]).view(len(index), -1, 4)
        valid = scores.isfinite() & boxes.isfinite().all(-1)
        boxes = ops.clip_boxes(boxes, batch.sizes)
        valid &= (boxes[..., 2:] - boxes[..., :2] > self.min_size).all(-1)

        keep = self.suppress(boxes.unflatten(1, (-1, topk)), valid.unflatten(1, (-1, topk)), batch)
        scores = torch.where(keep.flatten(1), scores, -torch.inf)
        scores, order = scores.topk(min(self.post_nms_topk[self.training], scores.shape[1]))
        valid = scores.isfinite()
        return Proposals(torch.where(valid[..., None], ops.take(boxes, order), 0), scores, valid)

    def suppress(self, boxes: Tensor, valid: Tensor, batch: Batch) -> Tensor:
        """Which of each level's `boxes` [B, levels, N, 4], best first, become proposals."""
        return self.nms(boxes, valid, self.nms_threshold)

    @staticmethod
    def nms(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
        labels = torch.zeros_like(valid, dtype=torch.long).flatten(0, 1)
        return ops.nms(boxes.flatten(0, 1), valid.flatten(0, 1), labels, threshold).view_as(valid)

    @torch.no_grad()
    def sample(self, pyramid: ops.Pyramid, anchors: Tensor, batch: Batch) -> AnchorSamples:
        iou, matched, is_best = ops.match(anchors[None], batch.boxes, batch.counts)
        low, high = self.iou_thresholds
        index, positive, valid = ops.sample(
            (iou >= high) | is_best,
            (iou < low) & ~is_best,
            self.samples_per_image,
            int(self.samples_per_image * self.positive_fraction),
        )
        matched = matched.gather(1, index)
        objects, classes = ops.take(batch.boxes, matched), batch.classes.gather(1, matched)
        kind = index % self.anchors_per_pixel
        patch, on_map = pyramid.neighbours(index // self.anchors_per_pixel)
        return AnchorSamples(anchors[index], objects, classes, kind, positive, valid, patch, on_map)

    def losses(self, patches: Tensor, samples: AnchorSamples) -> dict[str, Tensor]:
        """From the features [B, S, 9, C] at `samples.patch`."""
        head = self.rpn_head
        patches = (patches * samples.on_map[..., None]).flatten(2)
        weight = head.conv.weight.permute(0, 2, 3, 1).flatten(1)
        x = F.linear(patches, weight, head.conv.bias).relu()

        def predict(layer: nn.Conv2d) -> Tensor:
            out = F.linear(x, layer.weight.flatten(1), layer.bias).float()
            out = out.unflatten(-1, (self.anchors_per_pixel, -1))
            return out.take_along_dim(samples.kind[..., None, None], 2)[:, :, 0]

        logits, deltas = predict(head.objectness_logits)[..., 0], predict(head.anchor_deltas)
        objectness = F.binary_cross_entropy_with_logits(
            logits, samples.positive.float(), samples.valid.float(), reduction="sum"
        )
        location = self.box_loss(
            deltas, samples.anchors, samples.objects, samples.classes, samples.positive
        )
        count = self.samples_per_image * len(patches)
        return {"loss_rpn_cls": objectness / count, "loss_rpn_loc": location / count}
