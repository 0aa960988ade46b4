"""Building a backbone for the batched model, and the checks of the shipped backbones' keys."""

from collections.abc import Callable, Iterator
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool

from longtail.config import add_check, add_keys
from longtail.config.limits import FRACTION, POSITIVE, one_of, violations
from longtail.modeling.backbones.fpn import FeaturePyramidNetwork
from longtail.modeling.backbones.timm import STAGE_NAMES, TimmBackbone
from longtail.modeling.backbones.vit import ViTBackbone
from longtail.modeling.convolutions import fold_frozen_norms
from longtail.modeling.layout import keep_contiguous
from longtail.registry import find

add_keys({"MODEL.RESNETS.TRAIN_AFFINE": False, "MODEL.TIMM": {"NAME": "", "DROP_PATH": 0.0}})

RESNET_FPN = "build_resnet_fpn_backbone"
SHIPPED = (RESNET_FPN, "build_timm_fpn_backbone", "build_vit_pyramid_backbone")


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return _with_pyramid(cfg, _from_timm(cfg, TimmBackbone))


@BACKBONE_REGISTRY.register()
def build_vit_pyramid_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return _with_pyramid(cfg, _from_timm(cfg, ViTBackbone))


def build_backbone(cfg: CfgNode) -> Backbone:
    name, rgb = cfg.MODEL.BACKBONE.NAME, ShapeSpec(channels=3)
    if name == RESNET_FPN:  # detectron2's, under the FPN that compiles
        backbone = _with_pyramid(cfg, build_resnet_backbone(cfg, rgb))
    else:
        backbone = _builder(cfg)(cfg, rgb)
    fold_frozen_norms(backbone, cfg.MODEL.RESNETS.TRAIN_AFFINE)
    return backbone if name in SHIPPED else keep_contiguous(backbone)


def _builder(cfg: CfgNode) -> Callable[[CfgNode, ShapeSpec], Backbone]:
    return find(BACKBONE_REGISTRY, cfg.MODEL.BACKBONE.NAME, "MODEL.BACKBONE.NAME")


def _from_timm(cfg: CfgNode, kind: Any) -> Backbone:
    timm, freeze_at = cfg.MODEL.TIMM, cfg.MODEL.BACKBONE.FREEZE_AT
    return kind(timm.NAME, cfg.MODEL.FPN.IN_FEATURES, timm.DROP_PATH, freeze_at)


def _with_pyramid(cfg: CfgNode, bottom_up: Backbone) -> FeaturePyramidNetwork:
    fpn = cfg.MODEL.FPN
    return FeaturePyramidNetwork(
        bottom_up=bottom_up,
        in_features=fpn.IN_FEATURES,
        out_channels=fpn.OUT_CHANNELS,
        norm=fpn.NORM,
        top_block=LastLevelMaxPool(),
        fuse_type=fpn.FUSE_TYPE,
    )


def is_run_of(taken: list[str], offered: list[str]) -> bool:
    """Whether `taken` are one or more consecutive ones of `offered`."""
    return bool(taken) and f" {' '.join(taken)} " in f" {' '.join(offered)} "


_NORMS = ("FrozenBN", "GN", "BN", "SyncBN")
_LIMITS = {
    "FPN.FUSE_TYPE": one_of("sum", "avg"),
    "FPN.NORM": one_of("", *_NORMS),
    "FPN.OUT_CHANNELS": POSITIVE,
    "RESNETS.DEPTH": one_of(18, 34, 50, 101, 152),
    "RESNETS.NORM": one_of(*_NORMS),
    "RESNETS.NUM_GROUPS": POSITIVE,
    "RESNETS.RES2_OUT_CHANNELS": POSITIVE,
    "RESNETS.STEM_OUT_CHANNELS": POSITIVE,
    "TIMM.DROP_PATH": FRACTION,
}


@add_check
def _check(cfg: CfgNode) -> Iterator[str]:
    model, resnet = cfg.MODEL, cfg.MODEL.RESNETS
    _builder(cfg)
    yield from violations(cfg, _LIMITS, "MODEL")
    if resnet.DEPTH < 50 and (resnet.RES2_OUT_CHANNELS != 64 or resnet.NUM_GROUPS != 1):
        yield f"A ResNet-{resnet.DEPTH} needs MODEL.RESNETS.RES2_OUT_CHANNELS 64 and NUM_GROUPS 1."
    if model.BACKBONE.NAME not in SHIPPED:
        return
    yield from violations(cfg, {"RES5_DILATION": one_of(1)}, "MODEL.RESNETS")
    for key, taken, offered in (
        ("RESNETS.OUT_FEATURES", resnet.OUT_FEATURES, list(STAGE_NAMES)),
        ("FPN.IN_FEATURES", model.FPN.IN_FEATURES, resnet.OUT_FEATURES),
    ):
        if not is_run_of(taken, offered):
            yield f"MODEL.{key} must be consecutive ones of {offered}, not {taken}."
            return
    if model.FPN.IN_FEATURES[-1] != "res5":
        yield "MODEL.FPN.IN_FEATURES must end with res5."
