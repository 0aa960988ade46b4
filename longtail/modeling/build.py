"""The model that a config names, from detectron2's registries."""

from collections.abc import Iterator

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN

from longtail.config import add_check, add_keys
from longtail.config.limits import NOT_NEGATIVE, numbers, one_of, violations
from longtail.errors import UserError
from longtail.modeling import adapter
from longtail.modeling.decoupled import checks as decoupled_checks
from longtail.modeling.decoupled.model import DecoupledDetector
from longtail.modeling.interface import DetectionModel
from longtail.modeling.rcnn import checks
from longtail.modeling.rcnn.components import unbatched_keys
from longtail.modeling.rcnn.model import LongTailRCNN
from longtail.registry import find
from longtail.structures.classes import Classes

add_keys({"MODEL.TRAINABLE": (), "MODEL.RESET": ()})

_LIMITS = {
    "KEYPOINT_ON": one_of(False),
    "LOAD_PROPOSALS": one_of(False),
    "PIXEL_MEAN": numbers(3),
    "PIXEL_STD": numbers(3),
    "ROI_HEADS.NUM_CLASSES": NOT_NEGATIVE,
}


def model_class(cfg: CfgNode) -> type:
    """The two R-CNNs are one model, which is batched unless one of its components cannot be."""
    kind = find(META_ARCH_REGISTRY, cfg.MODEL.META_ARCHITECTURE, "MODEL.META_ARCHITECTURE")
    if kind in (LongTailRCNN, GeneralizedRCNN):
        return GeneralizedRCNN if unbatched_keys(cfg) else LongTailRCNN
    return kind


def build_model(cfg: CfgNode, classes: Classes) -> DetectionModel:
    """With random weights, on the CPU. `DetectionModel.place` moves it."""
    stated = cfg.MODEL.ROI_HEADS.NUM_CLASSES
    if stated not in (0, len(classes)):
        raise UserError(
            f"MODEL.ROI_HEADS.NUM_CLASSES is {stated}, and there are {len(classes)} classes. "
            "Set it to 0 to take the number from the data."
        )
    kind = model_class(cfg)
    if issubclass(kind, DetectionModel):
        model = kind(cfg, classes)  # type: ignore[call-arg]
    else:
        model = adapter.StockModel(kind, cfg, classes)

    parameters = dict(model.network.named_parameters())
    for key in ("TRAINABLE", "RESET"):
        for part in cfg.MODEL[key]:
            if not any(part in name for name in parameters):
                raise UserError(f"MODEL.{key} has {part!r}, which is in no parameter's name.")
    model.train_only(cfg.MODEL.TRAINABLE)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("No parameter is both in MODEL.TRAINABLE and trained by MODEL.LOSSES.")
    return model


@add_check
def _check(cfg: CfgNode) -> Iterator[str]:
    yield from violations(cfg, _LIMITS, "MODEL")
    if cfg.MODEL.META_ARCHITECTURE == "LongTailRCNN" and not cfg.MODEL.ROI_BOX_HEAD.NAME:
        yield (
            "The config describes no model: MODEL.ROI_BOX_HEAD.NAME is empty. Start it from a "
            "recipe with an FPN, as with `_BASE_: own_data_rcnn`."
        )
    elif issubclass(kind := model_class(cfg), LongTailRCNN):
        yield from (f"{kind.__name__} cannot have this {key}." for key in unbatched_keys(cfg))
        yield from checks.problems(cfg)
    elif kind is DecoupledDetector:
        yield from decoupled_checks.problems(cfg)
    elif not issubclass(kind, DetectionModel):
        yield from adapter.problems(kind, cfg)
