"""The box head's last layers: class scores, and boxes from shared regressors.

Shapes: B images, N RoIs an image, D features an RoI, C classes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from longtail import ops
from longtail.config import add_keys
from longtail.errors import UserError
from longtail.modeling.classifiers import build_classifier
from longtail.modeling.losses import ClassificationLoss, Labels, build_classification_loss
from longtail.modeling.losses.boxes import BoxLoss
from longtail.modeling.losses.classification import counts
from longtail.modeling.rcnn.selection import Selection
from longtail.modeling.sharing import SharedLinear, Sharing
from longtail.structures.classes import Category, Classes
from longtail.structures.detections import Detections

add_keys({"TEST.NORCAL_GAMMA": 0.0})


class BoxTargets(NamedTuple):
    boxes: Tensor  # [B, N, 4], the RoIs
    objects: Tensor  # [B, M, 4], the objects of the first M RoIs; the rest are background
    labels: Tensor  # [B, N]; C stands for background
    valid: Tensor  # [B, N]
    is_pseudo: Tensor  # [B], as in `Batch`
    localizes: Tensor  # [B]


def classes_or_count(cfg: CfgNode, classes: Classes | None) -> Classes:
    """`classes`, or nameless ones for a component that is built from a config alone."""
    if classes is not None:
        return classes
    if not cfg.MODEL.ROI_HEADS.NUM_CLASSES:
        raise UserError("Set MODEL.ROI_HEADS.NUM_CLASSES, or pass the training data's `classes`.")
    return Classes.uncounted([Category(n, str(n)) for n in range(cfg.MODEL.ROI_HEADS.NUM_CLASSES)])


class BoxPredictor(nn.Module):
    """Serves the batched heads, and also stands in for `FastRCNNOutputLayers` in stock ones."""

    calibration: Tensor | None
    left_out: Tensor | None

    @configurable
    def __init__(
        self,
        *,
        in_features: int,
        classes: Classes,
        sharing: Sharing,
        classification: ClassificationLoss,
        classifier: nn.Module,
        transform: Box2BoxTransform,
        selection: Selection,
        smooth_l1_beta: float = 0.0,
        box_loss_weight: float = 1.0,
        box_loss_type: str = "smooth_l1",
        norcal_gamma: float = 0.0,
        trained_groups: str = "rcf",
    ) -> None:
        """Classes outside `trained_groups` take no part in the classification loss."""
        super().__init__()
        self.num_classes, self.classification = len(classes), classification
        self.cls_score = classifier
        self.bbox_pred = SharedLinear((in_features,), 4, classes, sharing)
        self.box_loss = BoxLoss(transform, box_loss_type, smooth_l1_beta, classes)
        self.transform, self.selection, self.box_loss_weight = transform, selection, box_loss_weight

        calibration = (counts(classes.image_counts) ** -norcal_gamma).float()
        self.register_buffer("calibration", calibration if norcal_gamma else None, False)
        left_out = [group not in trained_groups for group in classes.frequencies]
        columns = F.pad(torch.tensor(left_out), (0, classification.extra_logits))
        self.register_buffer("left_out", columns if any(left_out) else None, False)

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec, classes: Classes | None = None
    ) -> dict[str, Any]:
        head, heads = cfg.MODEL.ROI_BOX_HEAD, cfg.MODEL.ROI_HEADS
        classes = classes_or_count(cfg, classes)
        if cfg.TEST.NORCAL_GAMMA and not classes.num_images:
            raise UserError(
                "TEST.NORCAL_GAMMA needs the training data's counts: set DATASETS.TRAIN."
            )
        in_features = input_shape.channels * (input_shape.height or 1) * (input_shape.width or 1)
        loss = build_classification_loss(head.CLS_LOSS, classes)
        num_logits = len(classes) + loss.extra_logits
        return {
            "in_features": in_features,
            "classes": classes,
            "sharing": Sharing.from_config(head.SHARING, head.CLS_AGNOSTIC_BBOX_REG),
            "classification": loss,
            "classifier": build_classifier(cfg, in_features, num_logits, loss.initial_bias),
            "transform": Box2BoxTransform(head.BBOX_REG_WEIGHTS),
            "selection": Selection(
                heads.SCORE_THRESH_TEST, heads.NMS_THRESH_TEST, cfg.TEST.DETECTIONS_PER_IMAGE
            ),
            "smooth_l1_beta": head.SMOOTH_L1_BETA,
            "box_loss_weight": head.BBOX_REG_LOSS_WEIGHT,
            "box_loss_type": head.BBOX_REG_LOSS_TYPE,
            "norcal_gamma": cfg.TEST.NORCAL_GAMMA,
            "trained_groups": cfg.DATASETS.TRAIN_GROUPS,
        }

    def deltas(self, x: Tensor, classes: Tensor) -> Tensor:
        """[B, N, 4] from `x` [B, N, D], by the regressors of `classes` [B, N] or [B, 1] alone."""
        rows = x.reshape(classes.numel(), -1, x.shape[-1]).float()
        with ops.no_autocast(x):
            return self.bbox_pred(rows, classes.flatten()).view(*x.shape[:2], 4)

    def move(self, x: Tensor, boxes: Tensor, classes: Tensor, sizes: Tensor) -> Tensor:
        """`boxes` [B, N, 4] as their classes' regressors would have them, within their images."""
        return self._moved(self.deltas(x, classes), boxes, sizes)

    def move_for_every_class(self, x: Tensor, boxes: Tensor, sizes: Tensor) -> Tensor:
        """The same as [B, N, C, 4]."""
        with ops.no_autocast(x):
            deltas = self.bbox_pred.for_every_class(x.float())
        return self._moved(deltas, boxes, sizes).unflatten(1, (x.shape[1], -1))

    def _moved(self, deltas: Tensor, boxes: Tensor, sizes: Tensor) -> Tensor:
        moved = self.transform.apply_deltas(deltas.flatten(0, 1), boxes.flatten(0, 1))
        return ops.clip_boxes(moved.view(len(boxes), -1, 4), sizes)

    def scores(self, x: Tensor) -> Tensor:
        """[B, N, C], calibrated by NorCal (Pan et al., 2021) if it is on."""
        with ops.no_autocast(x):  # half-precision scores would tie
            scores = self.classification.scores(self.cls_score(x.float()))
        if self.calibration is None:
            return scores
        background = (1 - scores.sum(-1, keepdim=True)).clamp(min=0)
        scores = scores * self.calibration
        if self.classification.is_distribution:
            scores = scores / (background + scores.sum(-1, keepdim=True))
        return scores

    def batch_losses(self, x: Tensor, targets: BoxTargets) -> dict[str, Tensor]:
        boxes, objects, classes, valid, is_pseudo, localizes = targets
        logits = self.cls_score(x.flatten(0, 1)).float()
        if self.left_out is not None:
            logits = logits.masked_fill(self.left_out, -1e4)
        labels = Labels(classes.flatten(), valid.flatten(), (valid & ~is_pseudo[:, None]).flatten())
        classification = self.classification(logits, labels)

        x, boxes, classes = (part[:, : objects.shape[1]] for part in (x, boxes, classes))
        positive = (classes < self.num_classes) & localizes[:, None]
        deltas = self.deltas(x, classes * positive)
        # Dividing by all RoIs gives each object the same weight, however many there are.
        count = valid.sum().clamp(min=1)
        location = self.box_loss(deltas, boxes, objects, classes, positive) / count
        return {"loss_cls": classification, "loss_box_reg": location * self.box_loss_weight}

    def detect(
        self, x: Tensor, boxes: Tensor, scores: Tensor, sizes: Tensor, floors: Tensor | None = None
    ) -> Detections:
        """The best of `scores` [B, N, C], or with `floors` [B, C] all that reach their floor."""

        def decode(images: slice, regions: Tensor, classes: Tensor) -> Tensor:
            rows = len(regions)
            features, starts = (
                ops.take(v[images].expand(rows, -1, -1), regions) for v in (x, boxes)
            )
            return self.move(features, starts, classes, sizes[images])

        if floors is None and ops.chosen_kernels():
            return self.selection.best_of_all(scores, self.move_for_every_class(x, boxes, sizes))
        if floors is None:
            return self.selection.best(scores, partial(decode, slice(None)))
        decoders = [partial(decode, slice(image, image + 1)) for image in range(len(x))]
        return self.selection.all_above(scores, floors, decoders)

    # What `StandardROIHeads` calls. It hands the result of `forward` to one of the other two.

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1)

    def losses(self, x: Tensor, proposals: Sequence[Instances]) -> dict[str, Tensor]:
        boxes = torch.cat([p.proposal_boxes.tensor for p in proposals])[None]
        objects = torch.cat(
            [p.get("gt_boxes" if p.has("gt_boxes") else "proposal_boxes").tensor for p in proposals]
        )[None]
        labels = torch.cat([p.gt_classes for p in proposals])[None]
        is_pseudo = labels.new_zeros(1, dtype=torch.bool)
        targets = BoxTargets(boxes, objects, labels, labels >= 0, is_pseudo, ~is_pseudo)
        return self.batch_losses(x[None], targets)

    def inference(
        self, x: Tensor, proposals: Sequence[Instances]
    ) -> tuple[list[Instances], list[Tensor]]:
        boxes = [p.proposal_boxes.tensor for p in proposals]
        lengths, pad = [len(part) for part in boxes], partial(pad_sequence, batch_first=True)
        scores = pad(list(self.scores(x).split(lengths)), padding_value=-1)
        sizes = torch.tensor([p.image_size for p in proposals], device=x.device)
        found = self.detect(pad(list(x.split(lengths))), pad(boxes), scores, sizes)
        instances = [found.instances(i, p.image_size) for i, p in enumerate(proposals)]
        return instances, [found.proposal[i, keep] for i, keep in enumerate(found.valid)]
