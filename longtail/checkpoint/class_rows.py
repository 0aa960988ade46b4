"""Rearranging a detector's per-class weights for a model with other classes, by class name."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor, nn

from longtail.modeling import BoxPredictor, ClassificationLoss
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
        if isinstance(module, BoxPredictor) and f"{name}.cls_score.weight" in state:
            loss = build_classification_loss(saved_loss, saved)
            _match_classifier(state, f"{name}.cls_score.", loss, saved, module, new)
            if saved.names != new.names:
                axes = _class_axes(saved_loss, saved)
                _match_statistics(state, f"{name}.classification.", axes, saved, module, new)
        elif isinstance(module, SharedLinear) and saved.names != new.names:
            _match_heads(state, f"{name}.", saved, module, new)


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
        value, rows = state[prefix + name], initial.to("cpu", copy=True)
        if value.shape[1:] != initial.shape[1:]:
            continue  # another box head, which the caller reports
        # A softmax's biases would start every sigmoid at one half.
        if name == "weight" or saved_loss.initial_bias or not loss.initial_bias:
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


def _places(saved: Sequence[Hashable], new: Sequence[Hashable]) -> Tensor:
    """Where each of `new` is in `saved`, or -1."""
    place_of = {name: place for place, name in enumerate(saved)}
    return torch.tensor([place_of.get(name, -1) for name in new])
