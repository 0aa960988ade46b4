"""Putting weights into a model, so that nothing is left random by accident."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from torch import Tensor, nn

from longtail.checkpoint.class_rows import match_classes, with_examples_matched
from longtail.checkpoint.weight_files import Weights
from longtail.errors import UserError, some
from longtail.modeling.sharing import SharedLinear
from longtail.structures.classes import Classes

logger = logging.getLogger(__name__)

_BODIES = ("backbone.bottom_up.", "backbone.")
_CLASSIFIER = ("fc.", "head.", "norm.", "fc_norm.", "attn_pool.")
_PER_CLASS = re.compile(r"\.(cls_score|bbox_pred|classification|mask_head\.predictor)\.")
_NOT_LEARNED = re.compile(
    r"^pixel_(mean|std)$|cell_anchors|num_batches_tracked$|relative_position_index$|attn_mask$"
)
_NOT_NEEDED_TO_DETECT = re.compile(r"^(domain_classifier|self_training)\.|\.classification\.")
_RESNET_RENAMES = (
    (r"^(conv1|bn1)\.", r"stem.\1."),
    (r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}"),
    (r"bn(\d)", r"conv\1.norm"),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
)


def load_weights(
    model: nn.Module, weights: Weights, classes: Classes, exactly: bool, reset: Sequence[str] = ()
) -> None:
    """Loads a backbone, or a detector whose classes are matched by name.

    With `exactly`, the model must come out computing just what the weights did. Otherwise only
    the backbone must be complete, and layers that the weights lack keep their initial values,
    as do those whose names contain one of `reset`.
    """
    weights = replace(weights, state=with_examples_matched(weights, model, classes))
    own = model.state_dict()
    # The part of the backbone that is pretrained: what is under its pyramid, if it has one.
    body = next((p for p in _BODIES if any(key.startswith(p) for key in own)), _BODIES[0])
    state = _for_classes(_renamed(weights, own, body), weights, model, classes)
    state = {key: value for key, value in state.items() if not _has(key, reset)}
    changed = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, SharedLinear) and not _convert_sharing(layer, f"{name}.", state)
    ]
    misfits = [key for key in state if key in own and state[key].shape != own[key].shape]
    fitting = {key: value for key, value in state.items() if key not in misfits}
    missing, unused = (
        [key for key in keys if not (_NOT_LEARNED.search(key) or _NOT_NEEDED_TO_DETECT.search(key))]
        for keys in model.load_state_dict(fitting, strict=False)
    )

    lacking, extra, misshapen = [key for key in missing if key not in misfits], unused, misfits
    if exactly:  # a Mask R-CNN's weights make a whole Faster R-CNN
        extra = [key for key in extra if ".mask_head." not in key]
    else:
        new = (".norms.", ".rescale.", *reset)
        lacking = [key for key in lacking if key.startswith(body) and not _has(key, new)]
        extra = [key for key in extra if key.startswith(body)]
        misshapen = [key for key in misshapen if not _PER_CLASS.search(key)]
    shapes = [f"{key} ({list(state[key].shape)}, not {list(own[key].shape)})" for key in misshapen]
    faults = {"lacks": lacking, "has more": extra, "has another shape for": shapes}
    if exactly:
        faults["shares differently"] = changed
        faults["does not know the classes"] = weights.unknown(classes) if weights.classes else []
    if reasons := "; ".join(f"it {what}: {some(keys, 3)}" for what, keys in faults.items() if keys):
        raise UserError(f"MODEL.WEIGHTS {weights.source} does not fit this model: {reasons}.")
    if missing:
        layers = ", ".join(_outermost(missing, own))
        logger.info(f"Weights from {weights.source}. New layers: {layers}.")


def _for_classes(
    state: dict[str, Tensor], weights: Weights, model: nn.Module, classes: Classes
) -> dict[str, Tensor]:
    """Weights that do not name their classes, such as detectron2's, are taken as they are."""
    if not weights.classes or weights.classes == classes:
        return state
    unknown = weights.unknown(classes)
    if len(unknown) == len(classes):
        return {key: value for key, value in state.items() if not _PER_CLASS.search(key)}
    match_classes(state, weights.classes, weights.cfg.MODEL.ROI_BOX_HEAD.CLS_LOSS, model, classes)
    if weights.classes.names != classes.names:
        kept = f"{len(classes) - len(unknown):,} classes keep their weights from {weights.source}."
        logger.info(f"{kept} New classes: {some(unknown) or 'none'}.")
    return state


def _has(key: str, parts: Sequence[str]) -> bool:
    return any(part in key for part in parts)


def _outermost(missing: list[str], own: dict[str, Tensor]) -> list[str]:
    """The fewest module names that cover the `missing` entries and no others."""
    loaded = [key for key in own if key not in missing and not _NOT_LEARNED.search(key)]
    covered = {prefix for key in loaded for prefix in accumulate(key.split("."), "{}.{}".format)}
    prefixes = (accumulate(key.split("."), "{}.{}".format) for key in missing)
    return list(dict.fromkeys(next(p for p in each if p not in covered) for each in prefixes))


def _renamed(weights: Weights, own: dict[str, Tensor], body: str) -> dict[str, Tensor]:
    state = dict(weights.state)
    timm_names = {key: f"{body}model.{key}" for key in state}
    kept = [key for key in state if timm_names[key] in own or not key.startswith(_CLASSIFIER)]
    if any(name in own for name in timm_names.values()):
        return {timm_names[key]: state[key] for key in kept}
    if "layer1.0.conv1.weight" in state:  # torchvision's and timm's ResNets
        return {body + _resnet_name(key): state[key] for key in kept}
    if weights.loose_names:
        logging.getLogger("detectron2.checkpoint").setLevel(logging.ERROR)
        state = align_and_update_state_dicts(own, state, c2_conversion=weights.caffe2)
        # Caffe2 had folded the statistics of its batch norms into their scales and shifts.
        for key in [key for key in own if weights.caffe2 and ".norm.running_" in key]:
            state.setdefault(key, torch.full_like(own[key], key.endswith("var")))
        return state
    if "stem.conv1.weight" in state or any(body + key in own for key in state):  # a body alone
        return {body + key: value for key, value in state.items()}
    return state


def _resnet_name(key: str) -> str:
    for pattern, replacement in _RESNET_RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def _convert_sharing(layer: SharedLinear, prefix: str, state: dict[str, Tensor]) -> bool:
    """Rewrites the layer's entries for its own sharing. Returns whether its outputs are kept."""
    theirs = {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}
    own = {key: value.cpu() for key, value in layer.state_dict().items()}
    same = theirs.keys() == own.keys() and theirs["weight"].shape == own["weight"].shape
    same = same and all(theirs[key].equal(own[key]) for key in own.keys() & {"heads", "alpha"})
    if same or not theirs:
        return True
    folded = layer.fold(theirs)
    for key in theirs:
        del state[prefix + key]
    if folded["weight"].shape != (len(layer.heads) * layer.outputs, *own["weight"].shape[1:]):
        state[prefix + "weight"] = folded["weight"]  # of other classes: a misfit
        return True
    converted = layer.unfold(folded)
    state.update({prefix + key: value for key, value in converted.items()})
    is_kept = torch.allclose(layer.fold(converted)["weight"], folded["weight"], atol=1e-6)
    return is_kept and not layer.cosine_scale  # whose branches do not mix linearly
