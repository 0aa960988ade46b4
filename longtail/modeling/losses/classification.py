"""What a classification method is.

Shapes: R regions, C classes. The background's label is C.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from longtail.errors import UserError, suggestion
from longtail.modeling.losses.boxes import masked_mean
from longtail.structures.classes import Classes

CLASSIFICATION_LOSS_REGISTRY = Registry("CLASSIFICATION_LOSS")


class Labels(NamedTuple):
    classes: Tensor  # [R]
    valid: Tensor  # [R]; the others are padding
    counted: Tensor  # [R], the valid ones from scenes: mosaics must not enter any statistic

    def mean(self, values: Tensor) -> Tensor:
        """Of one value a region, over the valid regions."""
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


@torch.compiler.disable
def summed_over_processes(value: Tensor) -> Tensor:
    if comm.get_world_size() > 1:
        dist.all_reduce(value)
    return value


def build_classification_loss(node: CfgNode, classes: Classes) -> ClassificationLoss:
    """The method `node.NAME`, with the keys under its name in capitals as arguments."""
    known = dict(CLASSIFICATION_LOSS_REGISTRY)
    if node.NAME not in known:
        hint = suggestion(node.NAME, known) or f" It may be {', '.join(known)}."
        raise UserError(f"MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME cannot be {node.NAME}.{hint}")
    arguments = {key.lower(): value for key, value in node.get(node.NAME.upper(), {}).items()}
    return known[node.NAME](classes, **arguments)
