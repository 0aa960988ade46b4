"""Refusing, by name and before any work, the values that a run cannot honour."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from detectron2.config import CfgNode

from longtail.config.defaults import LOSSES
from longtail.config.loading import flatten
from longtail.config.stages import stages_of
from longtail.errors import UserError
from longtail.names import BOX_SOURCES, EXTRA_METRICS

# The weights pass from stage to stage, so a stage cannot change what they mean.
ARCHITECTURE = (
    "INPUT.FORMAT",
    "MODEL.ANCHOR_GENERATOR.",
    "MODEL.BACKBONE.NAME",
    "MODEL.FPN.",
    "MODEL.PIXEL_",
    "MODEL.RESNETS.",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS",
    "MODEL.ROI_HEADS.IN_FEATURES",
    "MODEL.ROI_HEADS.NAME",
    "MODEL.RPN.IN_FEATURES",
    "MODEL.RPN.BBOX_REG_WEIGHTS",
    "MODEL.RPN.CONV_DIMS",
    "MODEL.ROI_BOX_CASCADE_HEAD.",
    "MODEL.TIMM.NAME",
    *(
        f"MODEL.{head}.{key}"
        for head in ("ROI_BOX_HEAD", "ROI_MASK_HEAD")
        for key in ("NUM_CONV", "NUM_FC", "CONV_DIM", "FC_DIM", "NORM", "POOLER_RESOLUTION")
    ),
)

_WHOLE_RUN = (
    *ARCHITECTURE,
    "FAST_PATH",
    "MODEL.DEVICE",
    "MODEL.MASK_ON",
    "MODEL.WEIGHTS",
    "OUTPUT_DIR",
    "SEED",
)

_PER_REGION_NORMS = ("", "GN", "FrozenBN")  # batch statistics would count the padding

_CHOICES: dict[str, tuple[Any, ...]] = {
    "DATALOADER.REPEAT_SQRT": (True,),
    "DATALOADER.SAMPLER_TRAIN": ("TrainingSampler", "RepeatFactorTrainingSampler", "ClassFirst"),
    "DATASETS.PROPOSAL_FILES_TEST": ((),),
    "DATASETS.PROPOSAL_FILES_TRAIN": ((),),
    "FLOAT32_PRECISION": ("",),
    "INPUT.CROP.ENABLED": (False,),
    "INPUT.FORMAT": ("BGR", "RGB"),
    "INPUT.MASK_FORMAT": ("polygon", "bitmask"),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": ("choice", "range"),
    "INPUT.MOSAIC.TEACH": ("all", "classifier"),
    "INPUT.RANDOM_FLIP": ("horizontal", "vertical", "none"),
    "MODEL.ANCHOR_GENERATOR.NAME": ("DefaultAnchorGenerator",),
    "MODEL.BACKBONE.NAME": (
        "build_resnet_fpn_backbone",
        "build_timm_fpn_backbone",
        "build_vit_pyramid_backbone",
    ),
    "MODEL.FPN.FUSE_TYPE": ("sum", "avg"),
    "MODEL.FPN.NORM": (*_PER_REGION_NORMS, "BN", "SyncBN"),
    "MODEL.KEYPOINT_ON": (False,),
    "MODEL.LOAD_PROPOSALS": (False,),
    "MODEL.META_ARCHITECTURE": ("LongTailRCNN", "GeneralizedRCNN"),
    "MODEL.PROPOSAL_GENERATOR.NAME": ("RPN",),
    "MODEL.RESNETS.DEFORM_ON_PER_STAGE": ([False] * 4,),
    "MODEL.RESNETS.DEPTH": (18, 34, 50, 101, 152),
    "MODEL.RESNETS.NORM": ("FrozenBN", "GN", "BN", "SyncBN"),
    "MODEL.RESNETS.RES5_DILATION": (1,),
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": ("smooth_l1",),
    "MODEL.ROI_BOX_HEAD.NAME": ("FastRCNNConvFCHead",),
    "MODEL.ROI_BOX_HEAD.NORM": _PER_REGION_NORMS,
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": ("ROIAlignV2",),
    "MODEL.ROI_BOX_HEAD.SHARING.GROUP_BY": ("", "count", "scale"),
    "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": (False,),
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": (False,),
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": (False,),
    "MODEL.ROI_HEADS.IOU_LABELS": ([0, 1],),
    "MODEL.ROI_HEADS.NAME": ("StandardROIHeads", "CascadeROIHeads"),
    "MODEL.ROI_MASK_HEAD.NAME": ("MaskRCNNConvUpsampleHead",),
    "MODEL.ROI_MASK_HEAD.NORM": _PER_REGION_NORMS,
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": ("ROIAlignV2",),
    "MODEL.ROI_MASK_HEAD.SHARING.GROUP_BY": ("", "count", "scale"),
    "MODEL.RPN.BBOX_REG_LOSS_TYPE": ("smooth_l1",),
    "MODEL.RPN.BOUNDARY_THRESH": (-1,),
    "MODEL.RPN.HEAD_NAME": ("StandardRPNHead",),
    "MODEL.RPN.IOU_LABELS": ([0, -1, 1],),
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": ("value", "norm", "global_norm"),
    "SOLVER.LR_SCHEDULER_NAME": ("WarmupMultiStepLR", "WarmupCosineLR"),
    "SOLVER.OPTIMIZER": ("SGD", "AdamW"),
    "SOLVER.REFERENCE_WORLD_SIZE": (0,),
    "SOLVER.RESCALE_INTERVAL": (False,),
    "SOLVER.WARMUP_METHOD": ("linear", "constant"),
    "TEST.AUG.ENABLED": (False,),
    "TEST.EXPECTED_RESULTS": ([],),
    "TEST.PRECISE_BN.ENABLED": (False,),
    "VERSION": (2,),
    "VIS_PERIOD": (0,),
}

# Ranges, for the keys whose ends match a pattern.
_RANGES: list[tuple[str, str, Callable[[Any], bool]]] = [
    (
        "SHARING.ALPHA|DROP_PATH|_TRAINING.DECAY|SHARE|MOMENTUM|POSITIVE_FRACTION|NMS_THRESH|_THRESH_TEST|WARMUP_FACTOR|MOSAIC.CROP",
        "from 0 to 1",
        lambda value: 0 <= value <= 1,
    ),
    (
        "EPOCHS|CLASSIFIER.(SIZE|IMS_PER_BATCH)|MOST_BOXES|SEESAW.EPS|BACKGROUND_RATIO|"
        "MAX_ITER|SOLVER.IMS_PER_BATCH|ACCUMULATE|CHECKPOINT_PERIOD|KEEP_CHECKPOINTS|_PER_IMAGE"
        "|NMS_TOPK_.*|MAX_SIZE_.*|POOLER_RESOLUTION|_DIM|_CHANNELS|CLIP_VALUE|RESNETS.NUM_GROUPS",
        "above 0",
        lambda value: value == "auto" or value > 0,
    ),
    (
        "BASE_LR|WEIGHT_DECAY|WARMUP_ITERS|NUM_WORKERS|NUM_CLASSES|MIN_SIZE_TEST|EVAL_PERIOD"
        "|SAMPLING_RATIO|TEST.IMS_PER_BATCH|REPEAT_THRESHOLD|NUM_CONV|NUM_FC|SMOOTH_L1_BETA"
        "|INPUT.PASTE",
        "0 or more",
        lambda value: value == "auto" or value >= 0,
    ),
    ("POOLER_RESOLUTION", "at most 64", lambda value: value <= 64),
    ("TRAIN_GROUPS", "some of the letters r, c and f", lambda v: v and set(v) <= set("rcf")),
    ("TEST.METRICS", f"some of {', '.join(EXTRA_METRICS)}", lambda v: set(v) <= set(EXTRA_METRICS)),
    (
        "MOSAIC.BOXES",
        f"a .json file or one of {', '.join(BOX_SOURCES)}",
        lambda value: value in BOX_SOURCES or value.endswith(".json"),
    ),
    ("PIXEL_MEAN|PIXEL_STD", "three numbers", lambda value: len(value) == 3),
    ("(RPN|BOX_HEAD).BBOX_REG_WEIGHTS", "four numbers", lambda value: len(value) == 4),
    ("MOSAIC.GRID", "rows and columns", lambda value: len(value) == 2 and min(value) > 0),
    ("MIN_SIZE_TRAIN", "one or more sizes", lambda value: value and min(value) >= 0),
    ("RPN.CONV_DIMS|ROI_HEADS.IOU_THRESHOLDS", "one number", lambda value: len(value) == 1),
    ("RPN.IOU_THRESHOLDS", "two rising numbers", lambda v: len(v) == 2 and 0 < v[0] <= v[1]),
    (
        "SOLVER.STEPS|COUNT_BINS|BIN_EDGES",
        "rising",
        lambda value: list(value) == sorted(set(value)),
    ),
    ("MODEL.LOSSES", f"some of {', '.join(LOSSES)}", lambda v: v and set(v) <= set(LOSSES)),
    (
        "MODEL.DEVICE",
        "auto, cpu, cuda or cuda:N",
        lambda value: bool(re.fullmatch(r"auto|cpu|cuda(:\d+)?", value)),
    ),
]


def validate(cfg: CfgNode) -> None:
    """Checks every stage, and raises one error that lists all that is wrong."""
    if not cfg.MODEL.FPN.IN_FEATURES:
        raise UserError(
            "MODEL.FPN.IN_FEATURES is empty, and only models with an FPN are supported. "
            "Start the config from a recipe, as with `_BASE_: own_data`."
        )
    problems = [
        f"STAGES.{name}.{key} cannot differ between stages: set it for the whole run."
        for name, overrides in cfg.STAGES.items()
        for key in flatten(overrides)
        if key.startswith(_WHOLE_RUN)
    ]
    problems += [
        f"STAGES.{name}.SOLVER.MAX_ITER must be a number: only the run's own can be auto."
        for name, overrides in cfg.STAGES.items()
        if flatten(overrides).get("SOLVER.MAX_ITER") == "auto"
    ]
    found = {}
    for stage in stages_of(cfg):
        found[stage.name] = list(_bad_values(stage.cfg)) or list(_conflicts(stage.cfg))
    for name, texts in found.items():
        for text in texts:
            everywhere = all(text in others for others in found.values())
            problems.append(text if everywhere else f"Stage {name}: {text}")
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))


def _bad_values(cfg: CfgNode) -> Iterator[str]:
    for key, value in flatten(cfg).items():
        if key in _CHOICES and value not in _CHOICES[key]:
            yield f"{key} must be {' or '.join(map(repr, _CHOICES[key]))}, not {value!r}."
        for pattern, wanted, holds in _RANGES:
            if re.search(f"({pattern})$", key) and not holds(value):
                yield f"{key} must be {wanted}, not {value!r}."


def _conflicts(cfg: CfgNode) -> Iterator[str]:
    model, resnet = cfg.MODEL, cfg.MODEL.RESNETS
    if resnet.DEPTH < 50 and (resnet.RES2_OUT_CHANNELS != 64 or resnet.NUM_GROUPS != 1):
        yield f"A ResNet-{resnet.DEPTH} needs MODEL.RESNETS.RES2_OUT_CHANNELS 64 and NUM_GROUPS 1."
    if not model.ROI_BOX_HEAD.NUM_FC + model.ROI_BOX_HEAD.NUM_CONV:
        yield "MODEL.ROI_BOX_HEAD.NUM_FC and NUM_CONV cannot both be 0."
    if int(model.ROI_HEADS.BATCH_SIZE_PER_IMAGE * model.ROI_HEADS.POSITIVE_FRACTION) < 1:
        yield "MODEL.ROI_HEADS.POSITIVE_FRACTION leaves no room for a positive region."
    if set(model.LOSSES) == {"mask"} and (not model.MASK_ON or cfg.INPUT.MOSAIC.SHARE == 1):
        yield "MODEL.LOSSES has only the mask loss, and there are no masks to train on."
    if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range" and len(cfg.INPUT.MIN_SIZE_TRAIN) != 2:
        yield "INPUT.MIN_SIZE_TRAIN must be two sizes when MIN_SIZE_TRAIN_SAMPLING is range."
    if cfg.SOLVER.MAX_ITER == "auto" and cfg.SOLVER.LR_SCHEDULER_NAME != "WarmupCosineLR":
        yield "SOLVER.MAX_ITER auto needs WarmupCosineLR, the schedule that fits any length."
    if cfg.SOLVER.NESTEROV and not cfg.SOLVER.MOMENTUM:
        yield "SOLVER.NESTEROV needs a SOLVER.MOMENTUM."
    share, batch = cfg.INPUT.MOSAIC.SHARE, cfg.SOLVER.IMS_PER_BATCH
    if 0 < share < 1 and not 0 < round(share * batch) < batch:
        yield f"INPUT.MOSAIC.SHARE {share} cannot split a SOLVER.IMS_PER_BATCH of {batch}."
    if share == 1 and cfg.INPUT.MOSAIC.TEACH == "classifier" and "cls" not in model.LOSSES:
        yield "INPUT.MOSAIC.TEACH classifier needs cls in MODEL.LOSSES, or nothing would learn."
    if model.ADVERSARIAL.ENABLED and not 0 < share < 1:
        yield "MODEL.ADVERSARIAL needs an INPUT.MOSAIC.SHARE between 0 and 1."
    if model.SELF_TRAINING.ENABLED and share != 0.5:
        yield "MODEL.SELF_TRAINING needs an INPUT.MOSAIC.SHARE of 0.5; its WEIGHT sets the balance."
    if set(cfg.DATASETS.TRAIN_GROUPS) != set("rcf") and model.ROI_BOX_HEAD.CLS_LOSS.NAME == "BAGS":
        yield "DATASETS.TRAIN_GROUPS cannot be used with BAGS, which has groups of its own."
    ious, weights = model.ROI_BOX_CASCADE_HEAD.IOUS, model.ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS
    if model.ROI_HEADS.NAME == "CascadeROIHeads" and (
        len(ious) != len(weights) or list(ious[:1]) != model.ROI_HEADS.IOU_THRESHOLDS
    ):
        yield (
            "MODEL.ROI_BOX_CASCADE_HEAD.IOUS must start at MODEL.ROI_HEADS.IOU_THRESHOLDS, "
            "and be as many as its BBOX_REG_WEIGHTS."
        )
    yield from _level_conflicts(model)
    yield from _sharing_conflicts(model, "ROI_BOX_HEAD", "CLS_AGNOSTIC_BBOX_REG")
    yield from _sharing_conflicts(model, "ROI_MASK_HEAD", "CLS_AGNOSTIC_MASK")


def _level_conflicts(model: CfgNode) -> Iterator[str]:
    """Each consumer of feature maps must take an unbroken run of what it is offered."""
    stages = ["res2", "res3", "res4", "res5"]
    levels = [name.replace("res", "p") for name in model.FPN.IN_FEATURES] + ["p6"]
    chain = {
        "RESNETS.OUT_FEATURES": (model.RESNETS.OUT_FEATURES, stages),
        "FPN.IN_FEATURES": (model.FPN.IN_FEATURES, model.RESNETS.OUT_FEATURES),
        "RPN.IN_FEATURES": (model.RPN.IN_FEATURES, levels),
        "ROI_HEADS.IN_FEATURES": (model.ROI_HEADS.IN_FEATURES, model.RPN.IN_FEATURES),
    }
    for key, (taken, offered) in chain.items():
        if not taken or f" {' '.join(taken)} " not in f" {' '.join(offered)} ":
            yield f"MODEL.{key} must be consecutive ones of {offered}, not {taken}."
            return
    if model.FPN.IN_FEATURES[-1] != "res5":
        yield "MODEL.FPN.IN_FEATURES must end with res5."
    if model.RPN.IN_FEATURES not in (levels, levels[:-1]):
        yield f"MODEL.RPN.IN_FEATURES must have all of {levels[:-1]}, or some would never learn."
    for key in ("SIZES", "ASPECT_RATIOS"):
        lists = model.ANCHOR_GENERATOR[key]
        if len(lists) not in (1, len(model.RPN.IN_FEATURES)) or len(set(map(len, lists))) != 1:
            yield f"MODEL.ANCHOR_GENERATOR.{key} needs one list, or an equally long one a level."


def _sharing_conflicts(model: CfgNode, head: str, agnostic_key: str) -> Iterator[str]:
    sharing, key = model[head].SHARING, f"MODEL.{head}.SHARING"
    groups = "".join(sharing.MERGE)
    if not set(groups) <= set("rcf") or len(set(groups)) < len(groups):
        yield f'{key}.MERGE must be sets of r, c and f that do not overlap, such as ["rc", "f"].'
    if bool(sharing.GROUP_BY) != (sharing.NUM_GROUPS > 0):
        yield f"{key}.GROUP_BY and NUM_GROUPS must be set together."
    if sharing.GROUP_BY and sharing.MERGE:
        yield f"{key}.GROUP_BY and MERGE cannot both be set."
    if model[head][agnostic_key] and (sharing.ALPHA or sharing.GROUP_BY or sharing.MERGE):
        yield f"MODEL.{head}.{agnostic_key} leaves nothing for {key} to share."
