"""What a classification method is.

Shapes: R RoIs, C classes. The background's label is C.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from longtail.config import add_check, add_keys
from longtail.ops import masked_mean
from longtail.registry import find
from longtail.structures.classes import Classes

CLASSIFICATION_LOSS_REGISTRY = Registry("CLASSIFICATION_LOSS")
LOSS_KEYS = "MODEL.ROI_BOX_HEAD.CLS_LOSS"

add_keys({f"{LOSS_KEYS}.NAME": "CrossEntropy"})


class Labels(NamedTuple):
    classes: Tensor  # [R]
    valid: Tensor  # [R]; the others are padding
    counted: Tensor  # [R], the valid ones that may enter a statistic: not the pseudo-labelled

    def mean(self, values: Tensor) -> Tensor:
        """Of one value an RoI, over the valid RoIs."""
        return masked_mean(values, self.valid)

    def one_hot(self, columns: int) -> Tensor:
        """[R, columns], boolean. With C columns, the background's rows are empty."""
        return self.classes[:, None] == torch.arange(columns, device=self.classes.device)


class ClassificationLoss(nn.Module, ABC):
    """How the box head's logits are trained and read.

    State goes in buffers, which checkpoints hold. Update them in place, and read nothing back to
    the host, so that the step can still be recorded as a graph.
    """

    extra_logits = 1
    """How many logits it wants besides one a class."""
    initial_bias = 0.0
    is_distribution = True
    """Whether the scores and the background's probability add up to 1."""
    summed_buffers: tuple[str, ...] = ()
    """The buffers that count. After each step they get the other processes' increments too."""

    def __init__(self, classes: Classes) -> None:
        super().__init__()
        self.num_classes = len(classes)

    @abstractmethod
    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        """The loss."""

    @abstractmethod
    def scores(self, logits: Tensor) -> Tensor:
        """Test-time scores [..., C]."""

    def constant(self, name: str, value: Tensor) -> None:
        """Keeps a tensor that follows from the training data, and so is not saved."""
        self.register_buffer(name, value.float() if value.is_floating_point() else value, False)


def counts(values: Sequence[int]) -> Tensor:
    """In float64. A class that training never saw counts as seen once."""
    return torch.tensor(values, dtype=torch.float64).clamp(min=1)


def build_classification_loss(node: CfgNode, classes: Classes) -> ClassificationLoss:
    """The method `node.NAME`, with the keys under its name in capitals as arguments."""
    kind = find(CLASSIFICATION_LOSS_REGISTRY, node.NAME, f"{LOSS_KEYS}.NAME")
    arguments = {key.lower(): value for key, value in node.get(node.NAME.upper(), {}).items()}
    return kind(classes, **arguments)


@add_check
def _check(cfg: CfgNode) -> list[str]:
    find(CLASSIFICATION_LOSS_REGISTRY, cfg.MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME, f"{LOSS_KEYS}.NAME")
    return []
