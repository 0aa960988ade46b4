"""The box head's last layers: class scores, and boxes from shared regressors.

Shapes: B images, N regions an image, D features a region, K detections an image.
"""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from longtail import ops
from longtail.classes import Classes
from longtail.errors import UserError
from longtail.modeling.losses import CLASSIFICATION_LOSS_REGISTRY, ClassificationLoss, box_loss
from longtail.modeling.rpn import Proposals
from longtail.modeling.sharing import SharedLinear, Sharing

_CANDIDATES_AT_ONCE = 1024


class BoxTargets(NamedTuple):
    boxes: Tensor  # [B, N, 4], the regions, positives first
    objects: Tensor  # [B, M, 4], the box of the object of each of the first M
    labels: Tensor  # [B, N]; the number of classes stands for background
    valid: Tensor  # [B, N]


class Detections(NamedTuple):
    """Best first, then padding."""

    boxes: Tensor  # [B, K, 4]
    scores: Tensor  # [B, K]
    classes: Tensor  # [B, K]
    proposal: Tensor  # [B, K], the region that each came from
    valid: Tensor  # [B, K]
    masks: Tensor | None = None  # [B, K, M, M], probabilities within the box

    def instances(self, image: int, size: tuple[int, int]) -> Instances:
        keep = self.valid[image]
        found = Instances(
            size,
            pred_boxes=Boxes(self.boxes[image, keep]),
            scores=self.scores[image, keep],
            pred_classes=self.classes[image, keep],
        )
        if self.masks is not None:
            found.pred_masks = self.masks[image, keep, None]
        return found


def classes_or_count(cfg: CfgNode, classes: Classes | None) -> Classes:
    """`classes`, or nameless ones for a component that is built from a config alone."""
    if classes is not None:
        return classes
    if not cfg.MODEL.ROI_HEADS.NUM_CLASSES:
        raise UserError("Set MODEL.ROI_HEADS.NUM_CLASSES, or pass the training data's `classes`.")
    return Classes.uncounted([str(number) for number in range(cfg.MODEL.ROI_HEADS.NUM_CLASSES)])


class BoxPredictor(nn.Module):
    """Serves the batched heads, and also stands in for `FastRCNNOutputLayers` in stock ones."""

    @configurable
    def __init__(
        self,
        *,
        in_features: int,
        classes: Classes,
        sharing: Sharing,
        classification: ClassificationLoss,
        transform: Box2BoxTransform,
        smooth_l1_beta: float = 0.0,
        box_loss_weight: float = 1.0,
        score_threshold: float = 0.0001,
        nms_threshold: float = 0.5,
        detections_per_image: int = 300,
    ) -> None:
        super().__init__()
        self.cls_score = nn.Linear(in_features, classification.num_logits)
        nn.init.normal_(self.cls_score.weight, std=0.01)
        nn.init.zeros_(self.cls_score.bias)
        self.bbox_pred = SharedLinear((in_features,), 4, classes, sharing)
        self.num_classes, self.classification = len(classes), classification
        self.transform, self.smooth_l1_beta = transform, smooth_l1_beta
        self.box_loss_weight = box_loss_weight
        self.score_threshold, self.nms_threshold = score_threshold, nms_threshold
        self.detections_per_image = detections_per_image

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec, classes: Classes | None = None
    ) -> dict[str, Any]:
        head, classes = cfg.MODEL.ROI_BOX_HEAD, classes_or_count(cfg, classes)
        area = (input_shape.height or 1) * (input_shape.width or 1)
        return {
            "in_features": input_shape.channels * area,
            "classes": classes,
            "sharing": Sharing.from_config(head.SHARING, head.CLS_AGNOSTIC_BBOX_REG),
            "classification": CLASSIFICATION_LOSS_REGISTRY.get(head.CLS_LOSS.NAME)(classes),
            "transform": Box2BoxTransform(head.BBOX_REG_WEIGHTS),
            "smooth_l1_beta": head.SMOOTH_L1_BETA,
            "box_loss_weight": head.BBOX_REG_LOSS_WEIGHT,
            "score_threshold": cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST,
            "nms_threshold": cfg.MODEL.ROI_HEADS.NMS_THRESH_TEST,
            "detections_per_image": cfg.TEST.DETECTIONS_PER_IMAGE,
        }

    def deltas(self, x: Tensor, classes: Tensor) -> Tensor:
        """[B, N, 4] from `x` [B, N, D], each region by its own class's regressor alone."""
        rows = x.flatten(0, 1)[:, None].float()
        with _full_precision(x):
            return self.bbox_pred(rows, classes.flatten()).view(*classes.shape, 4)

    def batch_losses(self, x: Tensor, targets: BoxTargets) -> dict[str, Tensor]:
        boxes, objects, labels, valid = targets
        logits = self.cls_score(x.flatten(0, 1)).float()
        classification = self.classification(logits, labels.flatten(), valid.flatten())

        x, boxes, labels = (part[:, : objects.shape[1]] for part in (x, boxes, labels))
        positive = labels < self.num_classes
        deltas = self.deltas(x, labels * positive)
        location = box_loss(deltas, boxes, objects, positive, self.transform, self.smooth_l1_beta)
        # Dividing by all regions gives each object the same weight, however many there are.
        location = location / valid.sum().clamp(min=1)
        return {"loss_cls": classification, "loss_box_reg": location * self.box_loss_weight}

    def detect(self, x: Tensor, proposals: Proposals, sizes: Tensor) -> Detections:
        """The best detections after per-class NMS.

        A candidate's fate depends only on better ones. So candidates are decoded and suppressed
        best first, a slice at a time, until the cap is reached: the rest cannot matter.
        """
        with _full_precision(x):  # half-precision scores would tie
            scores = self.classification.scores(self.cls_score(x.float()))
        waiting = torch.where(proposals.valid[..., None], scores.nan_to_num(-1), -1).flatten(1)
        kept: list[Tensor] = []
        while True:
            score, index = waiting.topk(min(_CANDIDATES_AT_ONCE, waiting.shape[1]))
            waiting.scatter_(1, index, -1)
            region, classes = index // self.num_classes, index % self.num_classes
            deltas = self.deltas(ops.take(x, region), classes).flatten(0, 1)
            boxes = self.transform.apply_deltas(
                deltas, ops.take(proposals.boxes, region).flatten(0, 1)
            ).view(len(x), -1, 4)
            passes = score > self.score_threshold
            valid = passes & boxes.isfinite().all(-1)
            fields = [ops.clip_boxes(boxes, sizes), score, classes, region, valid]
            if kept:
                fields = [torch.cat(pair, 1) for pair in zip(kept, fields, strict=True)]
            fields[4] = ops.nms(fields[0], fields[4], fields[2], self.nms_threshold)
            order = (~fields[4]).byte().argsort(stable=True)[:, : self.detections_per_image]
            kept = [ops.take(fields[0], order), *(field.gather(1, order) for field in fields[1:])]
            has_room = kept[4].sum(1) < self.detections_per_image
            if not (has_room & passes[:, -1]).any():
                return Detections(*kept)

    # What `StandardROIHeads` calls. It hands the result of `forward` to one of the other two.

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1)

    def losses(self, x: Tensor, proposals: list[Instances]) -> dict[str, Tensor]:
        boxes = torch.cat([p.proposal_boxes.tensor for p in proposals])
        objects = torch.cat(
            [p.get("gt_boxes" if p.has("gt_boxes") else "proposal_boxes").tensor for p in proposals]
        )
        labels = torch.cat([p.gt_classes for p in proposals])[None]
        return self.batch_losses(
            x[None], BoxTargets(boxes[None], objects[None], labels, labels >= 0)
        )

    def inference(
        self, x: Tensor, proposals: list[Instances]
    ) -> tuple[list[Instances], list[Tensor]]:
        boxes = [p.proposal_boxes.tensor for p in proposals]
        valid = [torch.ones(len(part), dtype=torch.bool, device=x.device) for part in boxes]
        found = self.detect(
            pad_sequence(list(x.split([len(part) for part in boxes])), batch_first=True),
            Proposals(pad_sequence(boxes, batch_first=True), pad_sequence(valid, batch_first=True)),
            torch.tensor([p.image_size for p in proposals], device=x.device),
        )
        instances = [found.instances(i, p.image_size) for i, p in enumerate(proposals)]
        return instances, [found.proposal[i, keep] for i, keep in enumerate(found.valid)]


def _full_precision(x: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)
