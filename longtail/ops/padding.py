"""Skipping padding where that is free."""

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
