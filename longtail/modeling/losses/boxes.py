"""The box regression loss of the RPN and of the box head."""

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor, nn

from longtail import ops
from longtail.distributed import summed_over_processes
from longtail.structures.classes import FREQUENCY_GROUPS, Classes


class BoxLoss(nn.Module):
    """Smooth L1 or GIoU, with a tally by class from which the regression bias can be read."""

    tally: Tensor  # [classes, 2]: the summed loss, and the number of boxes

    def __init__(
        self, transform: Box2BoxTransform, kind: str, beta: float, classes: Classes
    ) -> None:
        super().__init__()
        self.transform, self.kind, self.beta = transform, kind, beta
        self.frequencies = classes.frequencies
        self.register_buffer("tally", torch.zeros(len(classes), 2), persistent=False)

    def forward(
        self, deltas: Tensor, boxes: Tensor, gt_boxes: Tensor, classes: Tensor, positive: Tensor
    ) -> Tensor:
        """The sum over the `positive` [B, N] boxes, which `deltas` should move onto `gt_boxes`."""
        if self.kind == "giou":
            moved = self.transform.apply_deltas(deltas.flatten(0, 1), boxes.flatten(0, 1))
            errors = 1 - ops.generalized_iou(moved.view_as(boxes), gt_boxes)
        else:
            targets = ops.encode_boxes(boxes, gt_boxes, self.transform.weights)
            targets = torch.where(positive[..., None], targets, 0)
            errors = F.smooth_l1_loss(deltas.float(), targets, reduction="none", beta=self.beta)
            errors = errors.sum(-1)
        errors = errors * positive
        entries = torch.stack([errors.detach(), positive.float()], -1)
        self.tally.index_add_(0, (classes * positive).flatten(), entries.flatten(0, 1))
        return errors.sum()

    def take_means(self, name: str) -> dict[str, float]:
        """Each frequency group's mean loss and number of boxes, since the last call."""
        by_class = summed_over_processes(self.tally.clone()).cpu().numpy()
        self.tally.zero_()
        means: dict[str, float] = {}
        for group, title in FREQUENCY_GROUPS.items():
            total, count = by_class[np.array(self.frequencies) == group].sum(0).tolist()
            if count:
                means |= {f"{name}/{title}": total / count, f"{name}_boxes/{title}": count}
        return means
