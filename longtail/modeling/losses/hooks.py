"""Methods that add to a step's losses, or reweight them, without being part of the detector."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

from detectron2.config import CfgNode
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from longtail.modeling.interface import Losses
from longtail.structures.batch import Batch

LOSS_HOOK_REGISTRY = Registry("LOSS_HOOK")


class ForwardPass(NamedTuple):
    batch: Batch
    maps: Sequence[Tensor]  # the pyramid's levels, finest first
    finest: int  # log2 of the first level's stride
    progress: Tensor  # the share of the stage that is done


class LossHook(nn.Module):
    """Every registered hook is offered each config, and they run in the order of registration."""

    attribute: ClassVar[str]
    """Its name in the model, and so in checkpoints."""

    @classmethod
    def from_config(cls, cfg: CfgNode, channels: int) -> Self | None:
        """None if the config does not turn it on. `channels` are those of the pyramid."""
        raise NotImplementedError

    def adjust(self, losses: Losses, forward_pass: ForwardPass) -> Losses:
        """The losses to train on, from those so far."""
        raise NotImplementedError
