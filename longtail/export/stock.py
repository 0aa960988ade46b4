"""A config and weights that unmodified detectron2 loads, with the sharing folded away."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import build_model
from torch import Tensor

from longtail.config import as_dict, flatten
from longtail.errors import UserError
from longtail.export.check import from_instances
from longtail.inference.detector import Detector
from longtail.modeling import BoxPredictor, LongTailRCNN, SharedLinear
from longtail.modeling.losses.softmax import CrossEntropy
from longtail.modeling.rcnn.roi_heads import BatchedROIHeads
from longtail.structures.predictions import Predictions

FILES = ("config.yaml", "model.pth", "classes.json")
_STOCK_COMPONENTS = {
    "MODEL.BACKBONE.NAME": ("build_resnet_fpn_backbone",),
    "MODEL.PROPOSAL_GENERATOR.NAME": ("RPN",),
    "MODEL.ROI_HEADS.NAME": ("StandardROIHeads", "CascadeROIHeads"),
    "MODEL.ROI_BOX_HEAD.NAME": ("FastRCNNConvFCHead",),
    "MODEL.ROI_BOX_HEAD.CLASSIFIER.NAME": ("Linear",),
}
_MAIN_ONLY = (
    "USE_FED_LOSS",
    "USE_SIGMOID_CE",
    "FED_LOSS_FREQ_WEIGHT_POWER",
    "FED_LOSS_NUM_CLASSES",
)


def write(detector: Detector, folder: Path, _: np.ndarray) -> None:
    if reasons := list(_obstacles(detector)):
        raise UserError(f"Stock detectron2 has no {', and no '.join(reasons)}. Use --format onnx.")
    (folder / "config.yaml").write_text(yaml.safe_dump(_config(detector), default_flow_style=None))
    torch.save({"model": _state(detector)}, folder / "model.pth")
    (folder / "classes.json").write_text(json.dumps(detector.class_names))


def earlier_export(folder: Path) -> Iterator[Path]:
    """Recognises an export that has no manifest: each file is as `write` makes it, and they fit."""
    config, weights, classes = (folder / name for name in FILES)
    with suppress(Exception):  # they may be anyone's files, of any content
        values = yaml.safe_load(text := config.read_text())
        is_ours = values["VERSION"] == 2 and values["MODEL"]["WEIGHTS"] == weights.name
        if not is_ours or text != yaml.safe_dump(values, default_flow_style=None):
            return
        yield config
        count = values["MODEL"].get("ROI_HEADS", {}).get("NUM_CLASSES", 80)
        with suppress(Exception):
            names = json.loads(text := classes.read_text())
            if len(names) == count and text == json.dumps(list(map(str, names))):
                yield classes
        content = torch.load(weights, weights_only=True, mmap=True)
        rows = {len(v) for key, v in content["model"].items() if key.endswith("cls_score.bias")}
        if list(content) == ["model"] and rows == {count + 1}:
            yield weights


def _obstacles(detector: Detector) -> Iterator[str]:
    if detector.cfg.MODEL.REFINER.ENABLED:
        yield "refiner"
        return
    model, heads = detector.cfg.MODEL, _heads(detector)
    if type(heads.last_predictor.classification).scores is not CrossEntropy.scores:
        yield f"scoring like {model.ROI_BOX_HEAD.CLS_LOSS.NAME}'s, which is not one softmax"
    if model.ROI_BOX_HEAD.COSINE_SCALE or (model.MASK_ON and model.ROI_MASK_HEAD.COSINE_SCALE):
        yield "cosine predictors"
    values = flatten(detector.cfg)
    for key, names in _STOCK_COMPONENTS.items():
        if values[key] in ("build_timm_fpn_backbone", "build_vit_pyramid_backbone"):
            yield "timm backbones"
        elif values[key] not in names:
            yield f"{key} {values[key]}"
    if model.ROI_HEADS.NAME == "CascadeROIHeads" and not _is_agnostic(
        heads.last_predictor.bbox_pred
    ):
        yield "cascade with class-specific regression"


def _heads(detector: Detector) -> BatchedROIHeads:
    assert isinstance(detector.model, LongTailRCNN)
    return detector.model.roi_heads


def _is_agnostic(layer: SharedLinear) -> bool:
    return bool(layer.alpha == 1 or layer.heads.max() == 0)


def _config(detector: Detector) -> dict[str, Any]:
    """The keys of inference that both builds of detectron2 have."""
    values, heads = flatten(detector.cfg), _heads(detector)
    values |= {
        "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
        "MODEL.WEIGHTS": "model.pth",
        "MODEL.ROI_HEADS.NUM_CLASSES": len(detector.classes),
        "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": _is_agnostic(heads.last_predictor.bbox_pred),
        "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": bool(
            heads.mask_head and _is_agnostic(heads.mask_head.predictor)
        ),
    }
    config: dict[str, Any] = {"VERSION": 2}
    for key, default in flatten(get_cfg()).items():
        is_wanted = (
            key.startswith(("MODEL.", "INPUT.", "TEST.DETECTIONS")) and key != "MODEL.DEVICE"
        )
        if is_wanted and not key.endswith(_MAIN_ONLY) and values[key] != default:
            *parents, name = key.split(".")
            node = config
            for parent in parents:
                node = node.setdefault(parent, {})
            # detectron2 refuses a float where its default is an int.
            node[name] = int(values[key]) if type(default) is int else as_dict(values[key])
    return config


def _state(detector: Detector) -> dict[str, Tensor]:
    extras = ("domain_classifier.", "self_training.")
    state = {
        k: v.contiguous()
        for k, v in detector.model.state_dict().items()
        if not k.startswith(extras)
    }
    for name, module in detector.model.named_modules():
        if isinstance(module, SharedLinear):
            own = {key: state.pop(f"{name}.{key}") for key in module.state_dict()}
            rows = module.outputs if _is_agnostic(module) else None
            state |= {f"{name}.{key}": value[:rows] for key, value in module.fold(own).items()}
        if isinstance(module, BoxPredictor) and module.calibration is not None:
            key = f"{name}.cls_score.bias"  # under a softmax, NorCal is a shift of the logits
            state[key] = state[key] + torch.nn.functional.pad(module.calibration.log(), (0, 1))
        if isinstance(module, torch.nn.BatchNorm2d) and detector.cfg.MODEL.RESNETS.TRAIN_AFFINE:
            state.pop(f"{name}.num_batches_tracked")
    return state


@torch.no_grad()
def detect(folder: Path, bgr: np.ndarray) -> Predictions:
    cfg = get_cfg()
    # Not merge_from_file, whose iopath logs a traceback where its telemetry is missing.
    cfg.merge_from_other_cfg(CfgNode(yaml.safe_load((folder / "config.yaml").read_text())))
    cfg.MODEL.DEVICE = "cpu"
    model = build_model(cfg).eval()
    model.load_state_dict(torch.load(folder / "model.pth")["model"])
    image = torch.from_numpy(bgr[..., :: -1 if cfg.INPUT.FORMAT == "RGB" else 1].copy())
    return from_instances(
        model.inference([{"image": image.permute(2, 0, 1)}], do_postprocess=False)[0]
    )
