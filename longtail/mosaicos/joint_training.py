"""MosaicOS's two baselines that learn from scenes and mosaics in the same step."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.utils import comm
from torch import Tensor, nn

from longtail.modeling.losses.boxes import masked_mean
from longtail.modeling.losses.classification import summed_over_processes


class SelfTraining(nn.Module):
    """The normalised loss of Zoph et al., 2020: (Lh + a · (mh / mp) · Lp) / (1 + a).

    Lh and Lp are the losses on human and on pseudo labels, and mh and mp their moving averages.
    The step's scenes come as one batch and its mosaics as the next, and the two are averaged.
    """

    averages: Tensor

    def __init__(self, weight: float, decay: float) -> None:
        super().__init__()
        self.weight, self.decay = weight, decay
        self.register_buffer("averages", torch.zeros(2, dtype=torch.float64))

    @torch.no_grad()
    def forward(self, loss: Tensor, is_mosaic: Tensor) -> Tensor:
        """What to multiply this batch's loss by."""
        loss = summed_over_processes(loss.double()) / comm.get_world_size()
        moved = torch.where(self.averages > 0, self.averages.lerp(loss, 1 - self.decay), loss)
        self.averages.copy_(torch.where(torch.stack([~is_mosaic, is_mosaic]), moved, self.averages))
        human, pseudo = self.averages
        return (
            2 / (1 + self.weight) * torch.where(is_mosaic, self.weight * human / pseudo, 1).float()
        )


class DomainClassifier(nn.Module):
    """Tells mosaics from scenes at each pixel, while the features learn to hide which is which."""

    def __init__(self, channels: int, hidden: int, weight: float, ramp: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(channels, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, 1, 1)
        )
        self.weight, self.ramp = weight, ramp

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
            logits = self.layers(reverse_gradient(features, strength))[:, 0].float()
            targets = is_mosaic[:, None, None].expand_as(logits).float()
            errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
            y, x = (torch.arange(side, device=sizes.device) << level for side in logits.shape[1:])
            inside = (y[:, None] < sizes[:, 0, None, None]) & (x < sizes[:, 1, None, None])
            losses.append(masked_mean(errors, inside))
        return torch.stack(losses).mean()


def reverse_gradient(x: Tensor, strength: Tensor) -> Tensor:
    return scale_gradient(x, -strength)


def scale_gradient(x: Tensor, factor: Tensor | float) -> Tensor:
    """`x` itself, whose gradient is multiplied on the way back."""
    return x.detach() + (x - x.detach()) * factor
