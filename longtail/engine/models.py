"""The model that a config asks for, and the settings that its weights bring with them."""

import logging

import torch
from detectron2.config import CfgNode

from longtail.classes import Classes
from longtail.config import as_dict, flatten, get_cfg, set_key
from longtail.errors import UserError, suggestion
from longtail.modeling import CLASSIFICATION_LOSS_REGISTRY, LongTailRCNN
from longtail.modeling.weight_files import Weights

logger = logging.getLogger(__name__)


def adopt_settings(cfg: CfgNode, weights: Weights) -> None:
    """Sets the input's normalisation and the stride's place to what the weights learned with."""
    defaults, values = flatten(get_cfg()), flatten(cfg)
    for key, needed in weights.settings.items():
        if values[key] not in (defaults[key], needed):
            raise UserError(
                f"{key} is {as_dict(values[key])}, and {weights.source} needs {needed}. "
                "Leave the key out: the weights set it."
            )
        set_key(cfg, key, needed)


def build_model(cfg: CfgNode, classes: Classes, device: torch.device) -> LongTailRCNN:
    stated = cfg.MODEL.ROI_HEADS.NUM_CLASSES
    if stated not in (0, len(classes)):
        raise UserError(
            f"MODEL.ROI_HEADS.NUM_CLASSES is {stated}, and there are {len(classes)} classes. "
            "Set it to 0 to take the number from the data."
        )
    loss, known = cfg.MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME, dict(CLASSIFICATION_LOSS_REGISTRY)
    if loss not in known:
        hint = suggestion(loss, known) or f" It may be {', '.join(known)}."
        raise UserError(f"MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME cannot be {loss}.{hint}")
    return LongTailRCNN(cfg, classes).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
