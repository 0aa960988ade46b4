"""The model that a config asks for, and the settings that its weights bring with them."""

import torch
from detectron2.config import CfgNode

from longtail.checkpoint.matching import load_weights
from longtail.checkpoint.weight_files import Weights
from longtail.config import as_dict, flatten, get_cfg, set_key
from longtail.config.validation import ARCHITECTURE
from longtail.errors import UserError, some
from longtail.modeling import LongTailRCNN
from longtail.structures.classes import Classes

_SCORING = ("CLS_LOSS.NAME", "COSINE_SCALE", "BAGS.BIN_EDGES")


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
    model = LongTailRCNN(cfg, classes)
    for key in ("TRAINABLE", "RESET"):
        for part in cfg.MODEL[key]:
            if not any(part in name for name, _ in model.named_parameters()):
                raise UserError(f"MODEL.{key} has {part!r}, which is in no parameter's name.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("No parameter is both in MODEL.TRAINABLE and trained by MODEL.LOSSES.")
    return model.to(device, memory_format=torch.channels_last)


def load_model(
    cfg: CfgNode, weights: Weights, classes: Classes, device: torch.device
) -> LongTailRCNN:
    """A model for inference that computes just what the weights did when they were saved."""
    if weights.config:
        then, now = flatten(weights.cfg), flatten(cfg)
        changed = [
            f"{key} {as_dict(value)}"
            for key, value in then.items()
            if now[key] != value and (key.startswith(ARCHITECTURE) or key.endswith(_SCORING))
        ]
        if changed:
            raise UserError(
                f"MODEL.WEIGHTS {weights.source} does not fit this config: it was trained with "
                f"{some(changed)}. Its run's config.yaml fits it."
            )
    model = build_model(cfg, classes, device)
    load_weights(model, weights, classes, exactly=True)
    return model.eval()
