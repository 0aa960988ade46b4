"""Forest R-CNN (Wu et al., ACM Multimedia 2020): parent classifiers, and NMS resampling.

Run it as `longtail` itself: python projects/forest_rcnn/forest_rcnn.py train --config-file ...
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from torch import Tensor, nn

from longtail import ops
from longtail.cli import main
from longtail.config import add_check, add_keys
from longtail.errors import UserError
from longtail.modeling import (
    CLASSIFICATION_LOSS_REGISTRY,
    CLASSIFIER_REGISTRY,
    BatchedRPN,
    ClassificationLoss,
    Labels,
)
from longtail.structures.batch import Batch
from longtail.structures.classes import Classes

TREES = "MODEL.ROI_BOX_HEAD.CLS_LOSS.FOREST.TREES"
add_keys(
    {
        TREES: [[0]],  # for each tree, the number of each class's parent
        "MODEL.RPN.RESAMPLING": {"RARE_THRESH": 0.9, "COMMON_THRESH": 0.8, "MIN_IOU": 0.3},
    }
)


def parent_counts(trees: Sequence[Sequence[int]]) -> list[int]:
    """With the background, which is its own parent."""
    return [max(tree) + 2 for tree in trees]


@CLASSIFIER_REGISTRY.register()
class ForestClassifier(nn.Module):
    """A hidden layer for the classes, and one for each tree, which does not train the features."""

    def __init__(
        self, cfg: CfgNode, in_features: int, num_logits: int, initial_bias: float
    ) -> None:
        super().__init__()
        counts = parent_counts(cfg.MODEL.ROI_BOX_HEAD.CLS_LOSS.FOREST.TREES)
        self.classes = _branch(in_features, num_logits - sum(counts))
        self.parents = nn.ModuleList(_branch(in_features, count) for count in counts)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.classes(x), *(branch(x.detach()) for branch in self.parents)], -1)


def _branch(width: int, outputs: int) -> nn.Module:
    hidden, logits = nn.Linear(width, width), nn.Linear(width, outputs)
    nn.init.xavier_uniform_(hidden.weight)
    nn.init.normal_(logits.weight, std=0.01)
    nn.init.zeros_(hidden.bias)
    nn.init.zeros_(logits.bias)
    return nn.Sequential(hidden, nn.ReLU(), logits)


@CLASSIFICATION_LOSS_REGISTRY.register()
class Forest(ClassificationLoss):
    """Each softmax is trained apart. In a score, a class is weighted by its parents' mean."""

    parents: Tensor  # [trees, classes + 1]

    def __init__(self, classes: Classes, *, trees: Sequence[Sequence[int]]) -> None:
        super().__init__(classes)
        if any(len(tree) != len(classes) for tree in trees):
            raise UserError(f"Each of {TREES} must have {len(classes)} parents. Run make_trees.py.")
        self.widths = [len(classes) + 1, *parent_counts(trees)]
        self.extra_logits = sum(self.widths) - len(classes)
        self.constant("parents", torch.tensor([[*tree, max(tree) + 1] for tree in trees]))

    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        targets = [labels.classes, *self.parents[:, labels.classes]]
        errors = [
            F.cross_entropy(own, target, reduction="none")
            for own, target in zip(logits.split(self.widths, -1), targets, strict=True)
        ]
        return labels.mean(torch.stack(errors).sum(0))

    def scores(self, logits: Tensor) -> Tensor:
        classes, *trees = logits.split(self.widths, -1)
        support = [
            own.softmax(-1).index_select(-1, parents)
            for own, parents in zip(trees, self.parents, strict=True)
        ]
        return (classes + torch.stack(support).mean(0).log()).softmax(-1)[..., :-1]


@PROPOSAL_GENERATOR_REGISTRY.register()
class ResamplingRPN(BatchedRPN):
    """In training, suppresses fewer of the proposals that overlap rarer objects."""

    groups: Tensor  # [classes]: 0 for rare, 1 for common and 2 for frequent

    @configurable
    def __init__(self, *, groups: list[int], resampling: CfgNode, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.thresholds = resampling.RARE_THRESH, resampling.COMMON_THRESH
        self.min_iou = resampling.MIN_IOU
        self.register_buffer("groups", torch.tensor(groups), persistent=False)

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec], classes: Classes
    ) -> dict[str, Any]:
        return super().from_config(cfg, input_shape, classes) | {
            "groups": ["rcf".index(group) for group in classes.frequencies],
            "resampling": cfg.MODEL.RPN.RESAMPLING,
        }

    def suppress(self, boxes: Tensor, valid: Tensor, batch: Batch) -> Tensor:
        keep = super().suppress(boxes, valid, batch)
        if not self.training:
            return keep
        for group in (1, 0):  # where a proposal overlaps both, the rarer decides
            is_member = self.groups[batch.classes] == group
            members = batch.boxes * is_member[..., None]  # the others become empty boxes
            iou = ops.match(boxes.flatten(1, 2), members, batch.counts).iou.view_as(keep)
            lenient = self.nms(boxes, valid, self.thresholds[group])
            keep = torch.where(iou >= self.min_iou, lenient, keep)
        return keep


@add_check
def _check(cfg: CfgNode) -> Iterator[str]:
    head = cfg.MODEL.ROI_BOX_HEAD
    if head.CLASSIFIER.NAME == "ForestClassifier" and head.CLS_LOSS.NAME != "Forest":
        yield "ForestClassifier needs MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME Forest."


if __name__ == "__main__":
    main()
