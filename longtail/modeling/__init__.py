"""The batched detector. Importing this package registers it with detectron2."""

from longtail.modeling.losses import (
    CLASSIFICATION_LOSS_REGISTRY,
    ClassificationLoss,
    Labels,
)
from longtail.modeling.rcnn.model import LongTailRCNN
from longtail.modeling.rcnn.predictor import BoxPredictor
from longtail.modeling.sharing import SharedLinear, Sharing

__all__ = [
    "CLASSIFICATION_LOSS_REGISTRY",
    "BoxPredictor",
    "ClassificationLoss",
    "Labels",
    "LongTailRCNN",
    "SharedLinear",
    "Sharing",
]
