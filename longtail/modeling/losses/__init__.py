"""Classification methods. Each is one small class, registered under its name."""

from longtail.modeling.losses import sigmoid, softmax
from longtail.modeling.losses.classification import (
    CLASSIFICATION_LOSS_REGISTRY,
    ClassificationLoss,
    Labels,
    build_classification_loss,
)

__all__ = [
    "CLASSIFICATION_LOSS_REGISTRY",
    "ClassificationLoss",
    "Labels",
    "build_classification_loss",
    "sigmoid",
    "softmax",
]
