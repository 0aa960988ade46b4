"""The batched detector. Importing this package registers it with detectron2."""

from longtail.modeling.losses import CLASSIFICATION_LOSS_REGISTRY, ClassificationLoss
from longtail.modeling.predictor import BoxPredictor
from longtail.modeling.rcnn import LongTailRCNN
from longtail.modeling.sharing import SharedLinear, Sharing

__all__ = [
    "CLASSIFICATION_LOSS_REGISTRY",
    "BoxPredictor",
    "ClassificationLoss",
    "LongTailRCNN",
    "SharedLinear",
    "Sharing",
]
