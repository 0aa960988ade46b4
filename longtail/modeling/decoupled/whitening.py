"""Reducing the backbone's tokens to the directions in which the training images vary."""

import torch
from torch import Tensor, nn


class Whitening(nn.Module):
    """Each layer's principal components, scaled half way to equal variance."""

    mean: Tensor  # [L, D]
    basis: Tensor  # [L, D, K]

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.channels = width // 3
        self.register_buffer("mean", torch.zeros(layers, width))
        self.register_buffer("basis", torch.zeros(layers, width, self.channels))

    @property
    def is_fitted(self) -> bool:
        return bool(self.basis.any())

    def fit(self, tokens: Tensor) -> None:
        """To a sample [N, L, D]."""
        tokens = tokens.double()
        centred = (tokens - tokens.mean(0)).transpose(0, 1)
        variances, axes = torch.linalg.eigh(centred.mT @ centred / len(tokens))
        variances = variances[:, None, -self.channels :]
        variances = variances.clamp(min=0) + 1e-5 * variances.amax(2, True) + 1e-12
        scales = variances**-0.25 / variances.sqrt().mean(2, True).sqrt()
        self.mean.copy_(tokens.mean(0))
        self.basis.copy_(axes[..., -self.channels :] * scales)

    def forward(self, tokens: Tensor) -> Tensor:
        """[..., L, K] from [..., L, D]."""
        layers = zip(tokens.unbind(-2), self.mean, self.basis, strict=True)
        return torch.stack([(own.float() - mean) @ basis for own, mean, basis in layers], -2)
