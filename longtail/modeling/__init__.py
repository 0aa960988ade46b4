"""The batched detector. Importing this package registers it with detectron2."""

from longtail.modeling.interface import DetectionModel, Losses
from longtail.modeling.losses import (
    CLASSIFICATION_LOSS_REGISTRY,
    ClassificationLoss,
    Labels,
)
from longtail.modeling.losses.hooks import LOSS_HOOK_REGISTRY, ForwardPass, LossHook
from longtail.modeling.rcnn.model import LongTailRCNN
from longtail.modeling.rcnn.predictor import BoxPredictor
from longtail.modeling.sharing import SharedLinear, Sharing

__all__ = [
    "CLASSIFICATION_LOSS_REGISTRY",
    "LOSS_HOOK_REGISTRY",
    "BoxPredictor",
    "ClassificationLoss",
    "DetectionModel",
    "ForwardPass",
    "Labels",
    "LongTailRCNN",
    "LossHook",
    "Losses",
    "SharedLinear",
    "Sharing",
]
