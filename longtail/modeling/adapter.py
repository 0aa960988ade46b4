"""Any model that follows detectron2's contract, as a `DetectionModel` with no fast path."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import (
    ANCHOR_GENERATOR_REGISTRY,
    PROPOSAL_GENERATOR_REGISTRY,
    ROI_HEADS_REGISTRY,
    ROI_MASK_HEAD_REGISTRY,
    RPN_HEAD_REGISTRY,
    GeneralizedRCNN,
    PanopticFPN,
    ProposalNetwork,
    RetinaNet,
    SemanticSegmentor,
)
from detectron2.structures import BitMasks, Instances
from detectron2.utils.events import EventStorage, get_event_storage
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from longtail.config import editable_copy, flatten, get_cfg
from longtail.errors import UserError
from longtail.modeling.interface import DetectionModel, Losses
from longtail.modeling.rcnn.components import unbatched_keys
from longtail.modeling.rcnn.roi_heads import BatchedROIHeads
from longtail.modeling.rcnn.rpn import BatchedRPN
from longtail.registry import find
from longtail.structures.batch import Batch
from longtail.structures.classes import Classes
from longtail.structures.detections import Detections
from longtail.structures.records import records_from_batch

PYTHON_STATE = "python_state."
_MASK_SIDE = 112  # for a model that gives its masks already pasted into the image

# Keys that only this project's layers read. A meta-architecture or RoI heads that use those
# layers list the keys, or their prefixes, in a class attribute `honoured_keys`.
_BATCHED_KEYS = (
    "DATASETS.TRAIN_GROUPS",
    "INPUT.MOSAIC.TEACH",
    "MODEL.ADVERSARIAL.ENABLED",
    "MODEL.LOSSES",
    "MODEL.REFINER.ENABLED",
    "MODEL.RESNETS.TRAIN_AFFINE",
    "MODEL.ROI_BOX_HEAD.CLASSIFIER.NAME",
    "MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME",
    "MODEL.ROI_BOX_HEAD.COSINE_SCALE",
    "MODEL.ROI_BOX_HEAD.SHARING.",
    "MODEL.ROI_MASK_HEAD.COSINE_SCALE",
    "MODEL.ROI_MASK_HEAD.SHARING.",
    "MODEL.SELF_TRAINING.ENABLED",
    "TEST.NORCAL_GAMMA",
    "TEST.ORACLE_CLASSES",
)


class StockModel(DetectionModel):
    def __init__(self, kind: type, cfg: CfgNode, classes: Classes) -> None:
        super().__init__()
        cfg = editable_copy(cfg)
        if cfg.MODEL.RETINANET.NUM_CLASSES not in (80, len(classes)):  # 80 is its default
            raise UserError(f"Leave MODEL.RETINANET.NUM_CLASSES out: the data has {len(classes)}.")
        cfg.MODEL.ROI_HEADS.NUM_CLASSES = cfg.MODEL.RETINANET.NUM_CLASSES = len(classes)
        self.model = kind(cfg)
        self.learns_masks = cfg.MODEL.MASK_ON and "mask" in cfg.MODEL.LOSSES
        self.has_masks, self.mask_format = cfg.MODEL.MASK_ON, cfg.INPUT.MASK_FORMAT
        for name, parameter in self.model.named_parameters():
            if "mask_head." in name and not self.learns_masks:
                parameter.requires_grad_(False)
        _save_python_state(self.model)

    @property
    def network(self) -> nn.Module:
        return self.model

    @property
    def size_divisibility(self) -> int:
        """The model pads for itself. This only groups the images that it will pad alike."""
        return getattr(getattr(self.model, "backbone", None), "size_divisibility", 0) or 1

    def losses(self, batch: Batch) -> Losses:
        records = records_from_batch(batch, self.mask_format if self.has_masks else None)
        # TorchScript would optimise a function, such as the focal loss, after its first calls.
        # That changes its rounding, and a resumed run would differ from an unbroken one.
        with _event_storage(), torch.jit.optimized_execution(False):
            losses = self.model(records)
        if "loss_mask" in losses:
            # detectron2 cannot leave out an object that has no mask, and would learn an empty one.
            has_masks = all(record["instances"].gt_masks.nonempty().all() for record in records)
            losses["loss_mask"] = losses["loss_mask"] * (self.learns_masks and has_masks)
        return {name: loss.float() for name, loss in losses.items()}

    @torch.no_grad()
    def detect(
        self, batch: Batch, floors: Tensor | None = None, masks: bool = True, min_score: float = 0
    ) -> Detections:
        assert floors is None, "the config's check refuses the metrics that need them"
        records = [{"image": record["image"]} for record in records_from_batch(batch, None)]
        with torch.autocast(self.device.type, enabled=False):  # as detectron2 evaluates
            if type(self.model).forward is GeneralizedRCNN.forward:
                outputs = self.model.inference(records, do_postprocess=False)
            else:
                outputs = [output["instances"] for output in self.model(records)]
        outputs = [one[one.scores.argsort(descending=True, stable=True)] for one in outputs]

        def padded(parts: Iterator[Tensor]) -> Tensor:
            return pad_sequence(list(parts), batch_first=True)

        classes = padded(one.pred_classes for one in outputs)
        return Detections(
            boxes=padded(one.pred_boxes.tensor for one in outputs),
            scores=padded(one.scores for one in outputs),
            classes=classes,
            proposal=torch.zeros_like(classes),
            valid=padded(one.scores >= min_score for one in outputs),
            masks=padded(map(_masks_within_boxes, outputs)) if masks and self.has_masks else None,
        )


def _masks_within_boxes(instances: Instances) -> Tensor:
    if not instances.has("pred_masks"):
        raise UserError("MODEL.MASK_ON is True, and the model gives no pred_masks.")
    if instances.pred_masks.dim() == 4:
        return instances.pred_masks[:, 0]
    pasted = BitMasks(instances.pred_masks)
    return pasted.crop_and_resize(instances.pred_boxes.tensor, _MASK_SIDE).float()


def _event_storage() -> Any:
    """detectron2's models log to the current storage, and fail if there is none."""
    try:
        return nullcontext(get_event_storage())
    except AssertionError:
        return EventStorage()


def _save_python_state(model: nn.Module) -> None:
    """Adds to the state dict the plain numbers that training changes, so that resuming is exact.

    RetinaNet, for one, keeps its loss normaliser in an attribute.
    """
    initial = _numbers(model)

    def save(module: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
        for name, value in _numbers(module).items():
            if initial.get(name) != value:
                dtype = torch.int64 if isinstance(value, int) else torch.float64
                state[prefix + PYTHON_STATE + name] = torch.tensor(value, dtype=dtype)

    def load(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        modules = dict(module.named_modules())
        for key in [key for key in state if key.startswith(prefix + PYTHON_STATE)]:
            path, _dot, name = key.removeprefix(prefix + PYTHON_STATE).rpartition(".")
            value = state.pop(key).item()
            if path in modules:
                setattr(modules[path], name, value)

    model.register_state_dict_post_hook(save)
    model.register_load_state_dict_pre_hook(load)


def _numbers(model: nn.Module) -> dict[str, int | float]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float) and not isinstance(value, bool)
    }


def problems(kind: type, cfg: CfgNode) -> Iterator[str]:
    """What a model of this class would ignore, or could not do."""
    model, parts = cfg.MODEL, [kind]
    if issubclass(kind, PanopticFPN | ProposalNetwork | SemanticSegmentor):
        yield f"MODEL.META_ARCHITECTURE cannot be {kind.__name__}: it must detect objects."
    if (
        model.ANCHOR_GENERATOR.NAME == "RotatedAnchorGenerator"
        or model.ROI_HEADS.NAME == "RROIHeads"
    ):
        yield "MODEL.ANCHOR_GENERATOR.NAME and MODEL.ROI_HEADS.NAME cannot be for rotated boxes."
    if issubclass(kind, GeneralizedRCNN):
        parts += _rcnn_components(model)
    if batched := [p.__name__ for p in parts if issubclass(p, BatchedROIHeads | BatchedRPN)]:
        yield f"{batched[0]} works only in the batched model, whose other components it needs."
    if issubclass(kind, RetinaNet) and model.MASK_ON:
        yield f"MODEL.MASK_ON must be False, as {kind.__name__} has no mask head."
    if model.MASK_ON and 0 < cfg.INPUT.MOSAIC.SHARE < 1:
        yield f"INPUT.MOSAIC.SHARE must be 0 or 1: {kind.__name__} needs masks in a whole batch."
    if uncapped := {"fixed", "pool"} & set(cfg.TEST.METRICS):
        yield f"TEST.METRICS cannot have {min(uncapped)}, as {kind.__name__} caps its detections."

    honoured = tuple(key for part in parts for key in getattr(part, "honoured_keys", ()))
    if not cfg.INPUT.MOSAIC.SHARE:
        honoured += ("INPUT.MOSAIC.",)
    cause = unbatched_keys(cfg)[0] if kind is GeneralizedRCNN else "MODEL.META_ARCHITECTURE"
    defaults = flatten(get_cfg())
    for key, value in flatten(cfg).items():
        if (
            key.startswith(_BATCHED_KEYS)
            and not key.startswith(honoured)
            and value != defaults[key]
        ):
            yield (
                f"{key} must be {defaults[key]!r}, not {value!r}. Only the batched model reads it, "
                f"and {cause} names a component that it cannot have."
            )


def _rcnn_components(model: CfgNode) -> list[type]:
    names = {
        "PROPOSAL_GENERATOR.NAME": (PROPOSAL_GENERATOR_REGISTRY, model.PROPOSAL_GENERATOR.NAME),
        "ANCHOR_GENERATOR.NAME": (ANCHOR_GENERATOR_REGISTRY, model.ANCHOR_GENERATOR.NAME),
        "RPN.HEAD_NAME": (RPN_HEAD_REGISTRY, model.RPN.HEAD_NAME),
        "ROI_HEADS.NAME": (ROI_HEADS_REGISTRY, model.ROI_HEADS.NAME),
        "ROI_MASK_HEAD.NAME": (ROI_MASK_HEAD_REGISTRY, model.ROI_MASK_HEAD.NAME),
    }
    return [find(registry, name, f"MODEL.{key}") for key, (registry, name) in names.items()]
