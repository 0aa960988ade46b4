"""Models and their components. Importing this package registers them, and adds their keys."""

from longtail.modeling.build import build_model
from longtail.modeling.classifiers import CLASSIFIER_REGISTRY
from longtail.modeling.decoupled.model import DecoupledDetector
from longtail.modeling.interface import DetectionModel, Losses
from longtail.modeling.losses import CLASSIFICATION_LOSS_REGISTRY, ClassificationLoss, Labels
from longtail.modeling.losses.hooks import LOSS_HOOK_REGISTRY, ForwardPass, LossHook
from longtail.modeling.rcnn.model import LongTailRCNN
from longtail.modeling.rcnn.predictor import BoxPredictor, BoxTargets
from longtail.modeling.rcnn.roi_heads import BatchedROIHeads, Scored
from longtail.modeling.rcnn.rpn import BatchedRPN, Proposals
from longtail.modeling.refiner import Refiner
from longtail.modeling.sharing import SharedLinear, Sharing

__all__ = [
    "CLASSIFICATION_LOSS_REGISTRY",
    "CLASSIFIER_REGISTRY",
    "LOSS_HOOK_REGISTRY",
    "BatchedROIHeads",
    "BatchedRPN",
    "BoxPredictor",
    "BoxTargets",
    "ClassificationLoss",
    "DecoupledDetector",
    "DetectionModel",
    "ForwardPass",
    "Labels",
    "LongTailRCNN",
    "LossHook",
    "Losses",
    "Proposals",
    "Refiner",
    "Scored",
    "SharedLinear",
    "Sharing",
    "build_model",
]
