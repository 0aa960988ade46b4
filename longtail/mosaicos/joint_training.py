"""MosaicOS's two baselines that learn from scene-centric images and mosaics in the same step."""

from collections.abc import Iterator, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor, nn

from longtail import ops
from longtail.config import add_check, add_keys
from longtail.config.limits import FRACTION, POSITIVE, violations
from longtail.modeling import LOSS_HOOK_REGISTRY, ForwardPass, Losses, LossHook
from longtail.ops import masked_mean

add_keys(
    {
        "MODEL.ADVERSARIAL": {"ENABLED": False, "WEIGHT": 0.1, "RAMP": 10.0, "CONV_DIM": 256},
        "MODEL.SELF_TRAINING": {"ENABLED": False, "WEIGHT": 1.0, "DECAY": 0.9997},
    }
)


@add_check
def _check(cfg: CfgNode) -> Iterator[str]:
    limits = {"ADVERSARIAL.CONV_DIM": POSITIVE, "SELF_TRAINING.DECAY": FRACTION}
    yield from violations(cfg, limits, "MODEL")
    share = cfg.INPUT.MOSAIC.SHARE
    if cfg.MODEL.ADVERSARIAL.ENABLED and not 0 < share < 1:
        yield "MODEL.ADVERSARIAL needs an INPUT.MOSAIC.SHARE between 0 and 1."
    if cfg.MODEL.SELF_TRAINING.ENABLED and share != 0.5:
        yield "MODEL.SELF_TRAINING needs an INPUT.MOSAIC.SHARE of 0.5; its WEIGHT sets the balance."


@LOSS_HOOK_REGISTRY.register()
class DomainClassifier(LossHook):
    """Tells mosaics from scenes at each pixel, while the features learn to hide which is which."""

    attribute = "domain_classifier"

    def __init__(self, channels: int, hidden: int, weight: float, ramp: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(channels, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, 1, 1)
        )
        self.weight, self.ramp = weight, ramp

    @classmethod
    def from_config(cls, cfg: CfgNode, channels: int) -> Self | None:
        node = cfg.MODEL.ADVERSARIAL
        return cls(channels, node.CONV_DIM, node.WEIGHT, node.RAMP) if node.ENABLED else None

    def adjust(self, losses: Losses, forward_pass: ForwardPass) -> Losses:
        batch, maps, finest, progress = forward_pass
        return losses | {"loss_domain": self(maps, finest, batch.sizes, batch.is_pseudo, progress)}

    def forward(
        self,
        maps: Sequence[Tensor],
        finest: int,
        sizes: Tensor,
        is_mosaic: Tensor,
        progress: Tensor,
    ) -> Tensor:
        strength = self.weight * (2 * torch.sigmoid(self.ramp * progress) - 1)  # as Ganin et al.
        losses = []
        for level, features in enumerate(maps, finest):
            logits = self.layers(ops.scale_gradient(features, -strength))[:, 0].float()
            targets = is_mosaic[:, None, None].expand_as(logits).float()
            errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
            y, x = (torch.arange(side, device=sizes.device) << level for side in logits.shape[1:])
            inside = (y[:, None] < sizes[:, 0, None, None]) & (x < sizes[:, 1, None, None])
            losses.append(masked_mean(errors, inside))
        return torch.stack(losses).mean()


@LOSS_HOOK_REGISTRY.register()
class SelfTraining(LossHook):
    """The normalised loss of Zoph et al., 2020: (Lh + a · (mh / mp) · Lp) / (1 + a).

    Lh and Lp are the losses on human and on pseudo labels, and mh and mp their moving averages.
    The step's scenes come as one batch and its mosaics as the next, and the two are averaged.
    """

    attribute = "self_training"
    averaged_buffers = ("averages",)
    averages: Tensor

    def __init__(self, weight: float, decay: float) -> None:
        super().__init__()
        self.weight, self.decay = weight, decay
        self.register_buffer("averages", torch.zeros(2, dtype=torch.float64))

    @classmethod
    def from_config(cls, cfg: CfgNode, channels: int) -> Self | None:
        node = cfg.MODEL.SELF_TRAINING
        return cls(node.WEIGHT, node.DECAY) if node.ENABLED else None

    def adjust(self, losses: Losses, forward_pass: ForwardPass) -> Losses:
        scale = self(sum(losses.values()), forward_pass.batch.is_pseudo[0])
        return {name: loss * scale for name, loss in losses.items()}

    @torch.no_grad()
    def forward(self, loss: Tensor, is_mosaic: Tensor) -> Tensor:
        """What to multiply this batch's loss by."""
        loss = loss.double()
        moved = torch.where(self.averages > 0, self.averages.lerp(loss, 1 - self.decay), loss)
        self.averages.copy_(torch.where(torch.stack([~is_mosaic, is_mosaic]), moved, self.averages))
        human, pseudo = self.averages
        relative = torch.where(is_mosaic, self.weight * human / pseudo, 1).float()
        return 2 / (1 + self.weight) * relative
