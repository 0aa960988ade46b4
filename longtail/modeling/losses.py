"""Classification methods, and the box loss that the RPN and the box head have in common."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from longtail import ops
from longtail.classes import Classes

CLASSIFICATION_LOSS_REGISTRY = Registry("CLASSIFICATION_LOSS")


class ClassificationLoss(nn.Module, ABC):
    """How the box head's logits are trained and read. State goes in buffers, which are saved."""

    def __init__(self, classes: Classes) -> None:
        super().__init__()
        self.num_classes = len(classes)

    @property
    def num_logits(self) -> int:
        return self.num_classes + 1

    @abstractmethod
    def forward(self, logits: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
        """The loss of the `valid` [R] rows of `logits`. The background's label is `num_classes`."""

    @abstractmethod
    def scores(self, logits: Tensor) -> Tensor:
        """Test-time scores [R, num_classes]."""


@CLASSIFICATION_LOSS_REGISTRY.register()
class CrossEntropy(ClassificationLoss):
    def forward(self, logits: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
        return masked_mean(F.cross_entropy(logits, labels, reduction="none"), valid)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)[..., :-1]


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean of the valid values, or 0 if there are none."""
    return (values * valid).sum() / valid.sum().clamp(min=1)


def box_loss(
    deltas: Tensor,
    boxes: Tensor,
    objects: Tensor,
    positive: Tensor,
    transform: Box2BoxTransform,
    beta: float,
) -> Tensor:
    """The summed smooth L1 loss of `deltas` that should move the `positive` boxes onto objects."""
    targets = ops.encode_boxes(boxes, objects, transform.weights)
    targets = torch.where(positive[..., None], targets, 0)
    errors = F.smooth_l1_loss(deltas.float(), targets, reduction="none", beta=beta)
    return (errors.sum(-1) * positive).sum()
