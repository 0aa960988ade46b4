"""What the losses of the RPN and of the heads have in common."""

import torch
import torch.nn.functional as F
from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor, nn

from longtail import ops


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean of the valid values, or 0 if there are none."""
    return (values * valid).sum() / valid.sum().clamp(min=1)


class BoxLoss(nn.Module):
    """The smooth L1 loss, with a tally by class from which the regression bias can be read."""

    tally: Tensor  # [classes, 2]: the summed loss, and the number of boxes

    def __init__(self, transform: Box2BoxTransform, beta: float, num_classes: int) -> None:
        super().__init__()
        self.transform, self.beta = transform, beta
        self.register_buffer("tally", torch.zeros(num_classes, 2), persistent=False)

    def forward(
        self, deltas: Tensor, boxes: Tensor, objects: Tensor, classes: Tensor, positive: Tensor
    ) -> Tensor:
        """The sum over the `positive` [B, N] boxes, which `deltas` should move onto `objects`."""
        targets = ops.encode_boxes(boxes, objects, self.transform.weights)
        targets = torch.where(positive[..., None], targets, 0)
        errors = F.smooth_l1_loss(deltas.float(), targets, reduction="none", beta=self.beta)
        errors = errors.sum(-1) * positive
        entries = torch.stack([errors.detach(), positive.float()], -1)
        self.tally.index_add_(0, (classes * positive).flatten(), entries.flatten(0, 1))
        return errors.sum()
