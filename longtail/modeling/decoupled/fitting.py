"""The convex fits of the classifier, on the CPU. Shapes: N rows, C classes, D channels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.modeling.decoupled.examples import BACKGROUND

NEVER = -50.0  # the logit of a class that has no examples
_PENALTY = 1e-3
_BACKGROUND_WEIGHT = 0.3  # of all classes' together
_MEAN_NORM = 10
_SHRINKAGE = 0.3
_ENOUGH_ROWS = 5


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def class_sums(rows: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Each class's sum [C, D] and number [C] of rows."""
    sums = rows.new_zeros(num_classes, rows.shape[1]).index_add_(0, labels, rows)
    return sums, labels.bincount(minlength=num_classes).float()


def within_class_covariance(rows: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    sums, counts = class_sums(rows, labels, num_classes)
    residuals = rows - (sums / counts.clamp(min=1)[:, None])[labels]
    return (residuals.T @ residuals).double() / max(len(rows), 1)


def softmax_regression(rows: Tensor, labels: Tensor, class_weights: Tensor) -> Linear:
    """Logits of the classes, and last of the background, for unit vectors `rows` [N, D].

    A class's rows share its weight in `class_weights` [C].
    """
    num_classes, is_class = len(class_weights), labels != BACKGROUND
    # The penalty then favours the directions in which a class's own examples agree.
    covariance = within_class_covariance(rows[is_class], labels[is_class], num_classes)
    variances, axes = torch.linalg.eigh(covariance)
    whitening = (axes * (variances + variances.mean() + 1e-6) ** -0.5).float()
    whitening *= _MEAN_NORM / (rows @ whitening).norm(dim=1).mean().clamp(min=1e-6)
    x, targets = rows @ whitening, torch.where(is_class, labels, num_classes)

    counts = targets.bincount(minlength=num_classes + 1)
    totals = class_weights * (counts[:-1] > 0)
    totals = torch.cat([totals, _BACKGROUND_WEIGHT * totals.sum()[None]])
    weights = (totals / counts.clamp(min=1))[targets]
    weights /= weights.sum().clamp(min=1e-12)
    # Classes with no rows stay out of the fit, so that they change nothing.
    present, targets = targets.unique(return_inverse=True)
    weight, bias = torch.zeros(len(present), x.shape[1]), torch.zeros(len(present))

    def loss() -> Tensor:
        errors = F.cross_entropy(F.linear(x, weight, bias), targets, reduction="none")
        return errors @ weights + _PENALTY * weight.square().sum()

    _minimise(loss, [weight, bias], steps=40)
    fitted = Linear(x.new_zeros(num_classes + 1, x.shape[1]), torch.full((num_classes + 1,), NEVER))
    fitted.weight[present], fitted.bias[present] = weight @ whitening.T, bias
    return fitted


def shrunk_precision(rows: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """The inverse of the covariance that the classes share."""
    covariance = within_class_covariance(rows, labels, num_classes)
    covariance.diagonal().add_(_SHRINKAGE * covariance.diagonal().mean() + 1e-7)
    return torch.cholesky_inverse(torch.linalg.cholesky(covariance)).float()


def discriminant(sums: Tensor, counts: Tensor, precision: Tensor) -> Linear:
    """Linear discriminant analysis with equal priors, from `class_sums`."""
    means = sums / counts.clamp(min=1)[:, None]
    weight = means @ precision
    # The mean of very few rows is so noisy that it is far from everything. This takes that
    # expected distance off, down to what a class of a few more rows has.
    ridge = torch.linalg.inv(precision).diagonal().mean() * _SHRINKAGE / (1 + _SHRINKAGE)
    noise = len(precision) - ridge * precision.trace()
    excess = noise * (1 / counts.clamp(1, _ENOUGH_ROWS) - 1 / _ENOUGH_ROWS)
    return Linear(weight, -0.5 * ((weight * means).sum(1) - excess))


def mixing_weights(logits: Tensor, labels: Tensor, is_possible: Tensor) -> Tensor:
    """How much to trust each of some heads, from their held-out `logits` [N, C, heads].

    `is_possible` [N, C] says which classes the heads had seen when they scored each row.
    """
    possible = is_possible[..., None]
    centred = (logits - (logits * possible).sum(1, True) / possible.sum(1, True)) * possible
    spread = (centred.square().sum((0, 1)) / possible.sum()).sqrt().clamp(min=1e-6)
    centred /= spread
    weights = labels.bincount().float()[labels] ** -0.75
    weights /= weights.sum()
    logs = torch.zeros(logits.shape[2])

    def loss() -> Tensor:
        mixed = (centred @ logs.exp()).masked_fill(~is_possible, -1e4)
        errors = F.cross_entropy(mixed, labels, reduction="none")
        return errors @ weights + _PENALTY * logs.exp().square().sum()

    _minimise(loss, [logs], steps=25)
    return logs.exp() / spread


def _minimise(loss: Callable[[], Tensor], parameters: Sequence[Tensor], steps: int) -> None:
    for parameter in parameters:
        parameter.requires_grad_(True)
    optimizer = torch.optim.LBFGS(parameters, max_iter=steps, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value.detach()

    optimizer.step(closure)
    for parameter in parameters:
        parameter.requires_grad_(False)
