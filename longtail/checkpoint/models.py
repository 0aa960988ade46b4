"""A model from its weights, and the settings that weights bring with them."""

import torch
from detectron2.config import CfgNode

from longtail.checkpoint.matching import load_weights
from longtail.checkpoint.weight_files import Weights
from longtail.config import as_dict, flatten, get_cfg, set_key
from longtail.config.validation import ARCHITECTURE
from longtail.errors import UserError, some
from longtail.modeling import DetectionModel, build_model
from longtail.structures.classes import Classes

_SCORING = ("CLS_LOSS.NAME", "HEAD.CLASSIFIER.NAME", "COSINE_SCALE", "BAGS.BIN_EDGES")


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


def load_model(
    cfg: CfgNode, weights: Weights, classes: Classes, device: torch.device
) -> DetectionModel:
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
    model = build_model(cfg, classes)
    load_weights(model.network, weights, classes, exactly=True)
    return model.place(device).eval()
