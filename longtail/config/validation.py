"""Refusing, by name and before any work, the values that a run cannot honour."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from detectron2.config import CfgNode

from longtail.config.caps import CAPS
from longtail.config.conflicts import conflicts
from longtail.config.defaults import LOSSES
from longtail.config.keys import ADDED_CHECKS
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
    "TEST.FIT_CAPS",
)

_PER_ROI_NORMS = ("", "GN", "FrozenBN")  # batch statistics would count the padding

_CHOICES: dict[str, tuple[Any, ...]] = {
    "DATASETS.PROPOSAL_FILES_TEST": ((),),
    "DATASETS.PROPOSAL_FILES_TRAIN": ((),),
    "FLOAT32_PRECISION": ("",),
    "INPUT.FORMAT": ("BGR", "RGB"),
    "INPUT.MASK_FORMAT": ("polygon", "bitmask"),
    "INPUT.MOSAIC.TEACH": ("all", "classifier"),
    "MODEL.ANCHOR_GENERATOR.NAME": ("DefaultAnchorGenerator",),
    "MODEL.BACKBONE.NAME": (
        "build_resnet_fpn_backbone",
        "build_timm_fpn_backbone",
        "build_vit_pyramid_backbone",
    ),
    "MODEL.FPN.FUSE_TYPE": ("sum", "avg"),
    "MODEL.FPN.NORM": (*_PER_ROI_NORMS, "BN", "SyncBN"),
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
    "MODEL.ROI_BOX_HEAD.NORM": _PER_ROI_NORMS,
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": ("ROIAlignV2",),
    "MODEL.ROI_BOX_HEAD.SHARING.GROUP_BY": ("", "count", "scale"),
    "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": (False,),
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": (False,),
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": (False,),
    "MODEL.ROI_HEADS.IOU_LABELS": ([0, 1],),
    "MODEL.ROI_HEADS.NAME": ("StandardROIHeads", "CascadeROIHeads"),
    "MODEL.ROI_MASK_HEAD.NAME": ("MaskRCNNConvUpsampleHead",),
    "MODEL.ROI_MASK_HEAD.NORM": _PER_ROI_NORMS,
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
        "MAX_ITER|ITER_FACTOR|SOLVER.IMS_PER_BATCH|ACCUMULATE|CHECKPOINT_PERIOD|KEEP_CHECKPOINTS|_PER_IMAGE"
        "|NMS_TOPK_.*|MAX_SIZE_.*|POOLER_RESOLUTION|_DIM|_CHANNELS|CLIP_VALUE|RESNETS.NUM_GROUPS",
        "above 0",
        lambda value: value == "auto" or value > 0,
    ),
    (
        "BASE_LR|WEIGHT_DECAY|WARMUP_ITERS|NUM_WORKERS|NUM_CLASSES|MIN_SIZE_TEST|EVAL_PERIOD"
        "|SAMPLING_RATIO|TEST.IMS_PER_BATCH|NUM_CONV|NUM_FC|SMOOTH_L1_BETA",
        "0 or more",
        lambda value: value == "auto" or value >= 0,
    ),
    ("POOLER_RESOLUTION", "at most 64", lambda value: value <= 64),
    ("TRAIN_GROUPS", "some of the letters r, c and f", lambda v: v and set(v) <= set("rcf")),
    ("TEST.FIT_CAPS", f"some of {', '.join(CAPS)}", lambda v: set(v) <= set(CAPS)),
    ("TEST.METRICS", f"some of {', '.join(EXTRA_METRICS)}", lambda v: set(v) <= set(EXTRA_METRICS)),
    (
        "MOSAIC.BOXES",
        f"a .json file or one of {', '.join(BOX_SOURCES)}",
        lambda value: value in BOX_SOURCES or value.endswith(".json"),
    ),
    ("PIXEL_MEAN|PIXEL_STD", "three numbers", lambda value: len(value) == 3),
    ("(RPN|BOX_HEAD).BBOX_REG_WEIGHTS", "four numbers", lambda value: len(value) == 4),
    ("MOSAIC.GRID", "rows and columns", lambda value: len(value) == 2 and min(value) > 0),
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
    found, checks = {}, [conflicts, *ADDED_CHECKS.values()]
    for stage in stages_of(cfg):
        found[stage.name] = list(_bad_values(stage.cfg)) or [
            problem for check in checks for problem in check(stage.cfg)
        ]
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
