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
