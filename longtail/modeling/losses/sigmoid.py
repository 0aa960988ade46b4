"""The methods that give each class a sigmoid of its own."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor

from longtail.config import add_check, add_keys
from longtail.config.limits import NOT_NEGATIVE, POSITIVE, violations
from longtail.modeling.losses.classification import (
    CLASSIFICATION_LOSS_REGISTRY,
    LOSS_KEYS,
    ClassificationLoss,
    Labels,
    counts,
)
from longtail.structures.classes import Classes

add_keys(
    {
        f"{LOSS_KEYS}.EQL.THRESHOLD": 0.0011,
        f"{LOSS_KEYS}.EQLV2": {"GAMMA": 12.0, "MU": 0.8, "ALPHA": 4.0},
        f"{LOSS_KEYS}.ECM.BACKGROUND_RATIO": 6.3313,
        f"{LOSS_KEYS}.FEDERATED": {"NUM_CLASSES": 50, "POWER": 0.5},
    }
)


@add_check
def _check(cfg: CfgNode) -> Iterator[str]:
    limits = {"ECM.BACKGROUND_RATIO": POSITIVE, "FEDERATED.NUM_CLASSES": NOT_NEGATIVE}
    return violations(cfg, limits, LOSS_KEYS)


@CLASSIFICATION_LOSS_REGISTRY.register()
class Sigmoid(ClassificationLoss):
    """Binary cross-entropy. Subclasses with an extra logit use it for the background."""

    extra_logits = 0
    initial_bias = -math.log(999)  # from 0, a thousand sigmoids would start at a loss of 700
    is_distribution = False

    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        return self.weighted_loss(logits, labels, 1.0)

    def weighted_loss(self, logits: Tensor, labels: Labels, weights: Tensor | float) -> Tensor:
        targets = labels.one_hot(logits.shape[1]).to(logits.dtype)
        errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return labels.mean((errors * weights).sum(1))

    def scores(self, logits: Tensor) -> Tensor:
        if self.extra_logits:
            return logits[..., :-1].sigmoid() * (-logits[..., -1:]).sigmoid()
        return logits.sigmoid()


def _image_shares(classes: Classes) -> Tensor:
    return counts(classes.image_counts) / max(classes.num_images, 1)


@CLASSIFICATION_LOSS_REGISTRY.register()
class BALMS(Sigmoid):
    """Ren et al., 2020, as they run it on LVIS: foreground RoIs add each class's prior odds."""

    offsets: Tensor

    def __init__(self, classes: Classes) -> None:
        super().__init__(classes)
        self.constant("offsets", _image_shares(classes).logit(1e-9))

    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        foreground = labels.classes[:, None] < self.num_classes
        return super().forward(logits + self.offsets * foreground, labels)


@CLASSIFICATION_LOSS_REGISTRY.register()
class EQL(Sigmoid):
    """Tan et al., 2020: ignores negative gradients on rare classes from other foreground RoIs."""

    is_rare: Tensor

    def __init__(self, classes: Classes, *, threshold: float) -> None:
        super().__init__(classes)
        self.constant("is_rare", _image_shares(classes) < threshold)

    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        foreground = labels.classes[:, None] < self.num_classes
        spared = foreground & self.is_rare & ~labels.one_hot(self.num_classes)
        return self.weighted_loss(logits, labels, ~spared)


@CLASSIFICATION_LOSS_REGISTRY.register()
class EQLv2(Sigmoid):
    """Tan et al., 2021: reweights each class until its upward and downward gradients balance."""

    extra_logits = 1
    summed_buffers = ("gradients",)
    gradients: Tensor  # [2, C], the sums so far of the upward and of the downward ones

    def __init__(self, classes: Classes, *, gamma: float, mu: float, alpha: float) -> None:
        super().__init__(classes)
        self.gamma, self.mu, self.alpha = gamma, mu, alpha
        self.register_buffer("gradients", torch.zeros(2, len(classes), dtype=torch.float64))

    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        up, down = self.gradients
        ratio = torch.where(self.gradients.any(), up / (down + 1e-10), 100).to(logits.dtype)
        negative = F.pad(torch.sigmoid(self.gamma * (ratio - self.mu)), (0, 1), value=1)
        targets = labels.one_hot(logits.shape[1])
        weights = torch.where(targets, 1 + self.alpha * (1 - negative), negative)

        sizes = (logits.detach().sigmoid() - targets.to(logits.dtype)).abs()
        sizes = sizes * weights * labels.counted[:, None]
        new = torch.stack([(sizes * targets).sum(0), (sizes * ~targets).sum(0)])
        self.gradients += new[:, :-1]
        return self.weighted_loss(logits, labels, weights)


@CLASSIFICATION_LOSS_REGISTRY.register()
class ECM(Sigmoid):
    """Cho and Krähenbühl, 2022: each class gets the margin that bounds its average precision."""

    extra_logits = 1
    initial_bias = 0.0
    margins: Tensor
    weights: Tensor

    def __init__(self, classes: Classes, *, background_ratio: float) -> None:
        super().__init__(classes)
        instances = counts(classes.instance_counts)
        instances = torch.cat([instances, background_ratio * instances.sum(0, keepdim=True)])
        odds_against = (instances.sum() - instances) / instances
        self.constant("margins", odds_against.log() / 4)
        self.constant("weights", odds_against * (1 / odds_against).log1p())

    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        return self.weighted_loss(2 * logits - self.margins, labels, self.weights)


@CLASSIFICATION_LOSS_REGISTRY.register()
class Federated(Sigmoid):
    """Zhou et al., 2021: a step trains the classes in its batch and a few others, mostly common."""

    rates: Tensor

    def __init__(self, classes: Classes, *, num_classes: int, power: float) -> None:
        super().__init__(classes)
        self.classes_per_step = num_classes
        self.constant("rates", counts(classes.image_counts) ** power)

    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        return self.weighted_loss(logits, labels, self.draw(labels))

    def draw(self, labels: Labels) -> Tensor:
        """[C]: which classes get a loss. The background takes up one place if it is present."""
        present = (labels.one_hot(self.num_classes + 1) & labels.valid[:, None]).any(0)
        # The first arrivals of exponential clocks are a draw without replacement.
        arrival = -torch.rand_like(self.rates).log() / self.rates
        rank = arrival.masked_fill(present[:-1], torch.inf).argsort().argsort()
        return present[:-1] | (rank < self.classes_per_step - present.sum())
