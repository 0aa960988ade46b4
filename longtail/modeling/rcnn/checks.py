"""What the batched model can honour of detectron2's keys."""

from collections.abc import Iterator

from detectron2.config import CfgNode
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY

from longtail.config.limits import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    Limit,
    numbers,
    one_of,
    violations,
)
from longtail.modeling.backbones.build import SHIPPED, is_run_of
from longtail.modeling.rcnn.cascade import BatchedCascadeHeads
from longtail.modeling.rcnn.components import roi_heads_class
from longtail.registry import find

LOSSES = ("rpn_cls", "rpn_loc", "cls", "box_reg", "mask")

_BOX_LOSS = {
    "BBOX_REG_LOSS_TYPE": one_of("smooth_l1", "giou"),
    "BBOX_REG_WEIGHTS": numbers(4),
    "SMOOTH_L1_BETA": NOT_NEGATIVE,
}
_POOLED_HEAD = {
    "CONV_DIM": POSITIVE,
    "NORM": one_of("", "GN", "FrozenBN"),  # batch statistics would count the padding
    "NUM_CONV": NOT_NEGATIVE,
    "POOLER_RESOLUTION": Limit("above 0 and at most 64", lambda side: 0 < side <= 64),
    "POOLER_SAMPLING_RATIO": NOT_NEGATIVE,
    "POOLER_TYPE": one_of("ROIAlignV2"),
}
_LIMITS = {
    "MODEL": {
        "LOSSES": Limit(f"some of {', '.join(LOSSES)}", lambda v: v and set(v) <= set(LOSSES)),
        "RESNETS.DEFORM_ON_PER_STAGE": one_of([False] * 4),
    },
    "MODEL.RPN": {
        **_BOX_LOSS,
        "BATCH_SIZE_PER_IMAGE": POSITIVE,
        "BOUNDARY_THRESH": one_of(-1),
        "CONV_DIMS": numbers(1),
        "IOU_LABELS": one_of([0, -1, 1]),
        "IOU_THRESHOLDS": Limit("two rising numbers", lambda v: len(v) == 2 and 0 < v[0] <= v[1]),
        "NMS_THRESH": FRACTION,
        "POSITIVE_FRACTION": FRACTION,
        "POST_NMS_TOPK_TEST": POSITIVE,
        "POST_NMS_TOPK_TRAIN": POSITIVE,
        "PRE_NMS_TOPK_TEST": POSITIVE,
        "PRE_NMS_TOPK_TRAIN": POSITIVE,
    },
    "MODEL.ROI_HEADS": {
        "BATCH_SIZE_PER_IMAGE": POSITIVE,
        "IOU_LABELS": one_of([0, 1]),
        "IOU_THRESHOLDS": numbers(1),
        "NMS_THRESH_TEST": FRACTION,
        "POSITIVE_FRACTION": FRACTION,
        "SCORE_THRESH_TEST": FRACTION,
    },
    "MODEL.ROI_BOX_HEAD": {
        **_BOX_LOSS,
        **_POOLED_HEAD,
        "FC_DIM": POSITIVE,
        "NUM_FC": NOT_NEGATIVE,
        "TRAIN_ON_PRED_BOXES": one_of(False),
        "USE_FED_LOSS": one_of(False),
        "USE_SIGMOID_CE": one_of(False),
    },
    "MODEL.ROI_MASK_HEAD": _POOLED_HEAD,
}


def problems(cfg: CfgNode) -> list[str]:
    bad_values = [text for at, limits in _LIMITS.items() for text in violations(cfg, limits, at)]
    return bad_values or [*_conflicts(cfg), *_level_conflicts(cfg.MODEL)]


def _conflicts(cfg: CfgNode) -> Iterator[str]:
    model, head = cfg.MODEL, cfg.MODEL.ROI_BOX_HEAD
    find(ROI_BOX_HEAD_REGISTRY, head.NAME, "MODEL.ROI_BOX_HEAD.NAME")
    if head.NAME == "FastRCNNConvFCHead" and not head.NUM_FC + head.NUM_CONV:
        yield "MODEL.ROI_BOX_HEAD.NUM_FC and NUM_CONV cannot both be 0."
    if int(model.ROI_HEADS.BATCH_SIZE_PER_IMAGE * model.ROI_HEADS.POSITIVE_FRACTION) < 1:
        yield "MODEL.ROI_HEADS.POSITIVE_FRACTION leaves no room for a foreground RoI."
    if set(model.LOSSES) == {"mask"} and not model.MASK_ON:
        yield "MODEL.LOSSES has only the mask loss, and there are no masks to train on."
    ious, weights = model.ROI_BOX_CASCADE_HEAD.IOUS, model.ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS
    if issubclass(roi_heads_class(cfg), BatchedCascadeHeads) and (
        len(ious) != len(weights) or list(ious[:1]) != model.ROI_HEADS.IOU_THRESHOLDS
    ):
        yield (
            "MODEL.ROI_BOX_CASCADE_HEAD.IOUS must start at MODEL.ROI_HEADS.IOU_THRESHOLDS, "
            "and be as many as its BBOX_REG_WEIGHTS."
        )


def _level_conflicts(model: CfgNode) -> Iterator[str]:
    """Each consumer of feature maps must take an unbroken run of what it is offered."""
    levels, pooled = model.RPN.IN_FEATURES, model.ROI_HEADS.IN_FEATURES
    offered = [name.replace("res", "p") for name in model.FPN.IN_FEATURES]
    if model.BACKBONE.NAME in SHIPPED and levels not in (offered, [*offered, "p6"]):
        yield f"MODEL.RPN.IN_FEATURES must have all of {offered}, and may add p6. It is {levels}."
    elif not is_run_of(pooled, levels):
        yield f"MODEL.ROI_HEADS.IN_FEATURES must be consecutive ones of {levels}, not {pooled}."
    for key in ("SIZES", "ASPECT_RATIOS"):
        lists = model.ANCHOR_GENERATOR[key]
        if len(lists) not in (1, len(levels)) or len(set(map(len, lists))) != 1:
            yield f"MODEL.ANCHOR_GENERATOR.{key} needs one list, or an equally long one a level."
