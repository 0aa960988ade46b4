"""Leaving padding out of a computation."""

import torch
from torch import Tensor


def in_use(mask: Tensor) -> Tensor:
    """Flat indices that cover the true entries of `mask`.

    On the CPU, where reading a tensor costs nothing, these are the true entries alone. Elsewhere
    they are all entries, so that the shape stays fixed: callers must still apply the mask.
    """
    if mask.is_cpu:
        return mask.flatten().nonzero()[:, 0]
    return torch.arange(mask.numel(), device=mask.device)


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean of the valid values, or 0 if there are none."""
    return (values * valid).sum() / valid.sum().clamp(min=1)


def cells_inside(sizes: Tensor, height: int, width: int) -> Tensor:
    """Which cells [B, height, width] lie in images whose own heights and widths are `sizes`."""
    y, x = (torch.arange(side, device=sizes.device) for side in (height, width))
    return (y[:, None] < sizes[:, 0, None, None]) & (x < sizes[:, 1, None, None])


def normalize(images: Tensor, sizes: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """A backbone's channels-last input, from `images` [B, H, W, 3], with zeros for padding."""
    inside = cells_inside(sizes, images.shape[1], images.shape[2])
    return ((images - mean) / std * inside[..., None]).permute(0, 3, 1, 2)
