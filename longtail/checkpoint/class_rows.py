"""Rearranging a detector's per-class weights for a model with other classes, by class name."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.modeling.roi_heads.mask_head import MaskRCNNConvUpsampleHead
from torch import Tensor, nn

from longtail.checkpoint.weight_files import Weights
from longtail.errors import UserError
from longtail.modeling import BoxPredictor, ClassificationLoss
from longtail.modeling.decoupled.classifier import ExampleClassifier
from longtail.modeling.losses import build_classification_loss
from longtail.modeling.losses.softmax import BAGS
from longtail.modeling.sharing import SharedLinear
from longtail.structures.classes import Category, Classes


def match_classes(
    state: dict[str, Tensor], saved: Classes, saved_loss: CfgNode, model: nn.Module, new: Classes
) -> None:
    """Rewrites `state`, which was trained on `saved` with `saved_loss`, for the model's classes.

    A class that both have keeps its classifier, regressor, mask predictor and loss statistics.
    """
    for name, module in model.named_modules():
        if isinstance(module, BoxPredictor) and any(key.startswith(f"{name}.") for key in state):
            loss = build_classification_loss(saved_loss, saved)
            _match_classifier(state, f"{name}.cls_score.", loss, saved, module, new)
            if saved.names != new.names:
                axes = _class_axes(saved_loss, saved)
                _match_statistics(state, f"{name}.classification.", axes, saved, module, new)
        elif isinstance(module, SharedLinear) and saved.names != new.names:
            _match_heads(state, f"{name}.", saved, module, new)
        elif saved.names != new.names:
            _match_stock_layers(state, f"{name}.", saved, module, new)


def with_examples_matched(weights: Weights, model: nn.Module, new: Classes) -> dict[str, Tensor]:
    """The weights' state, in which a classifier that keeps examples has the model's classes."""
    state = dict(weights.state)
    for name, module in model.named_modules():
        if (
            isinstance(module, ExampleClassifier)
            and weights.classes
            and f"{name}.examples" in state
        ):
            saved = {key: state[f"{name}.{key}"] for key in module.state_dict()}
            adapted = module.adapt(saved, _places(weights.classes.names, new.names))
            state |= {f"{name}.{key}": value for key, value in adapted.items()}
    return state


def _match_classifier(
    state: dict[str, Tensor],
    prefix: str,
    saved_loss: ClassificationLoss,
    saved: Classes,
    predictor: BoxPredictor,
    new: Classes,
) -> None:
    """New classes, and extra logits that the saved loss did not have, keep their initial rows."""
    loss = predictor.classification
    saved_logits, logits = _logit_names(saved_loss, saved), _logit_names(loss, new)
    if saved_logits == logits:
        return
    places = _places(saved_logits, logits)
    for name, initial in predictor.cls_score.state_dict().items():
        value, rows = state.get(prefix + name), initial.to("cpu", copy=True)
        if value is None or value.shape[1:] != initial.shape[1:]:
            continue  # another classifier or box head, which the caller reports
        if (value.shape[:1], initial.shape[:1]) != ((len(saved_logits),), (len(logits),)):
            if value.shape != initial.shape or len(saved) + 1 in value.shape[:1]:
                raise UserError(f"Cannot tell which classes the rows of {prefix}{name} are for.")
            continue  # a hidden layer
        # A softmax's biases would start every sigmoid at one half.
        if not name.endswith("bias") or saved_loss.initial_bias or not loss.initial_bias:
            rows[places >= 0] = value[places[places >= 0]]
        state[prefix + name] = rows


def _logit_names(loss: ClassificationLoss, classes: Classes) -> list[Hashable]:
    """What each logit stands for: a class, or the loss's nth extra logit of so many."""
    names: list[Hashable] = [(number, loss.extra_logits) for number in range(loss.extra_logits)]
    columns = (loss.column + 2).tolist() if isinstance(loss, BAGS) else range(len(classes))
    for column, name in sorted(zip(columns, classes.names, strict=True)):
        names.insert(column, name)
    return names


def _class_axes(loss: CfgNode, classes: Classes) -> dict[str, list[int]]:
    """The axes of each of a loss's statistics that grow when a class is added."""
    larger = replace(
        classes,
        categories=[*classes.categories, Category("", "")],
        image_counts=[*classes.image_counts, 1],
        instance_counts=[*classes.instance_counts, 1],
        mean_scales=[*classes.mean_scales, 1.0],
    )
    before, after = (
        build_classification_loss(loss, each).state_dict() for each in (classes, larger)
    )
    return {
        name: [axis for axis, size in enumerate(value.shape) if after[name].shape[axis] == size + 1]
        for name, value in before.items()
    }


def _match_statistics(
    state: dict[str, Tensor],
    prefix: str,
    class_axes: dict[str, list[int]],
    saved: Classes,
    predictor: BoxPredictor,
    new: Classes,
) -> None:
    """Along a class axis the classes come first, and then any others, such as the background."""
    for name, initial in predictor.classification.state_dict().items():
        if prefix + name not in state or not class_axes.get(name):
            continue
        value, is_known = state[prefix + name], torch.ones(initial.shape, dtype=torch.bool)
        for axis in class_axes[name]:
            others = range(value.shape[axis] - len(saved))
            places = _places([*saved.names, *others], [*new.names, *others])
            value = value.index_select(axis, places.clamp(min=0))
            is_known.movedim(axis, 0)[places < 0] = False
        state[prefix + name] = torch.where(is_known, value, initial.cpu())


def _match_heads(
    state: dict[str, Tensor], prefix: str, saved: Classes, layer: SharedLinear, new: Classes
) -> None:
    """Each of the layer's heads becomes the mean of its known classes' heads.

    A head of new classes alone starts as the class-agnostic branch, or else as the mean class.
    """
    if prefix + "weight" not in state:
        return
    num_heads = len(state[prefix + "weight"]) // layer.outputs
    saved_heads = state.pop(prefix + "heads", torch.arange(len(saved)) % num_heads)
    places = _places(saved.names, new.names)
    counts = torch.tensor(saved.instance_counts).clamp(min=1).double()
    members = F.one_hot(layer.heads.cpu()).T * torch.where(places >= 0, counts[places], 0)
    totals = members.sum(1, keepdim=True)
    for name in ("weight", "bias"):
        value = state[prefix + name]
        by_class = value.double().reshape(num_heads, -1)[saved_heads]
        default = state.get(f"{prefix}shared_{name}", counts @ by_class / counts.sum()).flatten()
        heads = torch.where(totals > 0, members @ by_class[places] / totals, default)
        state[prefix + name] = heads.to(value.dtype).reshape(-1, *value.shape[1:])
    if "heads" in layer.state_dict():
        state[prefix + "heads"] = layer.heads.cpu()


def _match_stock_layers(
    state: dict[str, Tensor], prefix: str, saved: Classes, module: Any, new: Classes
) -> None:
    """detectron2's own per-class layers, in a model that is trained through the adapter."""

    def rows(classes: Classes) -> dict[str, list[Any]]:
        if isinstance(module, FastRCNNOutputLayers):
            deltas = list(product(classes.names, range(4)))
            return {"cls_score": [*classes.names, None], "bbox_pred": deltas}
        if isinstance(module, RetinaNetHead):
            anchors = range(module.cls_score.out_channels // len(new))
            return {"cls_score": list(product(anchors, classes.names))}
        return {"predictor": classes.names} if isinstance(module, MaskRCNNConvUpsampleHead) else {}

    for (layer, saved_rows), new_rows in zip(rows(saved).items(), rows(new).values(), strict=True):
        places = _places(saved_rows, new_rows)
        for name, initial in getattr(module, layer).state_dict().items():
            value = state.get(f"{prefix}{layer}.{name}")
            if value is not None and (len(value), len(initial)) == (len(saved_rows), len(places)):
                matched = initial.to("cpu", copy=True)
                matched[places >= 0] = value[places[places >= 0]]
                state[f"{prefix}{layer}.{name}"] = matched


def _places(saved: Sequence[Hashable], new: Sequence[Hashable]) -> Tensor:
    """Where each of `new` is in `saved`, or -1."""
    place_of = {name: place for place, name in enumerate(saved)}
    return torch.tensor([place_of.get(name, -1) for name in new])
