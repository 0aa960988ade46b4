"""Muon (Jordan et al., 2024): momentum, made orthogonal, for the weights of hidden layers.

torch's own takes no convolutions and computes in bf16, which many CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_MIN_OUTPUTS = 24  # a narrower layer is taken for a predictor, which AdamW trains better
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.775, 2.0315), 5


def suits_muon(parameter: nn.Parameter) -> bool:
    return parameter.dim() > 1 and len(parameter) >= _MIN_OUTPUTS


class Muon(torch.optim.Optimizer):
    """Its updates are as large as AdamW's (Liu et al., 2025), so the two share a learning rate."""

    def __init__(
        self, groups: Iterable[dict[str, Any]], lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            rate, momentum = group["lr"], group["momentum"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                gradient, state = weight.grad.flatten(1), self.state[weight]
                if not state:
                    state["velocity"] = torch.zeros_like(gradient)
                velocity = state["velocity"].mul_(momentum).add_(gradient)
                update = orthogonalized(gradient.add(velocity, alpha=momentum))
                weight.mul_(1 - rate * group["weight_decay"])
                weight.sub_(
                    update.reshape(weight.shape), alpha=rate * 0.2 * max(update.shape) ** 0.5
                )


def orthogonalized(matrix: Tensor) -> Tensor:
    """With its singular values near 1, by Newton-Schulz iterations on the smaller Gram matrix."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    (constant, linear, quadratic), gram = _COEFFICIENTS, matrix @ matrix.T
    product = torch.eye(len(gram), device=gram.device)
    for _ in range(_ITERATIONS):
        factor = torch.addmm(gram, gram, gram, beta=linear, alpha=quadratic)
        factor.diagonal().add_(constant)
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrix
