import json
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
import torch
from detectron2.modeling import ROI_HEADS_REGISTRY
from helpers import CLASSES, enliven, tiny_config

from longtail import Detector
from longtail.checkpoint.saving import make_checkpoint
from longtail.cli import main
from longtail.errors import UserError
from longtail.export import export
from longtail.export import onnx as onnx_format
from longtail.export import stock as stock_format
from longtail.export.check import assert_agrees, check_image, detect_with_source
from longtail.modeling import CLASSIFIER_REGISTRY, LongTailRCNN
from longtail.modeling.classifiers import Linear
from longtail.modeling.rcnn.roi_heads import BatchedROIHeads

BOX, MASK = "MODEL.ROI_BOX_HEAD", "MODEL.ROI_MASK_HEAD"
CASCADE = {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"}
STOCK_CAN = {
    "sharing": {f"{BOX}.SHARING": {"ALPHA": 0.5, "MERGE": "r"}, f"{MASK}.SHARING.ALPHA": 0.5},
    "norcal": {
        "TEST.NORCAL_GAMMA": 0.5,
        f"{BOX}.CLS_LOSS.NAME": "BalancedSoftmax",
        "MODEL.MASK_ON": False,
    },
    "agnostic cascade": CASCADE | {f"{BOX}.SHARING.ALPHA": 1, "MODEL.RESNETS.TRAIN_AFFINE": True},
}
STOCK_CANNOT = {
    "Seesaw": {f"{BOX}.CLS_LOSS.NAME": "Seesaw"},
    "BAGS": {f"{BOX}.CLS_LOSS.NAME": "BAGS"},
    "ECM": {f"{BOX}.CLS_LOSS.NAME": "ECM"},
    "cosine": {f"{BOX}.COSINE_SCALE": 5, f"{MASK}.COSINE_SCALE": 5, f"{MASK}.SHARING.ALPHA": 0.5},
    "cascade": CASCADE | {f"{BOX}.SHARING.ALPHA": 0.5},
    "refiner": CASCADE | {"MODEL.REFINER.ENABLED": True},
    "timm": {
        "MODEL.BACKBONE.NAME": "build_timm_fpn_backbone",
        "MODEL.TIMM.NAME": "swin_tiny_patch4_window7_224",
    },
    "timm backbones": {
        "MODEL.BACKBONE.NAME": "build_vit_pyramid_backbone",
        "MODEL.TIMM.NAME": "vit_small_patch14_dinov2",
    },
}


def checkpoint_of(settings, folder):
    roomy = {
        "INPUT.MIN_SIZE_TEST": 100,
        "INPUT.MAX_SIZE_TEST": 300,
        "TEST.DETECTIONS_PER_IMAGE": 40,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 40,
    }
    cfg = tiny_config(roomy | settings)
    torch.save(
        make_checkpoint(enliven(LongTailRCNN(cfg, CLASSES)), cfg, CLASSES, "train", 0),
        folder / "source.pth",
    )
    return str(folder / "source.pth")


def assert_agrees_at_another_size(source, module, folder):
    detector = Detector.load(source, ["MODEL.DEVICE", "cpu", "FAST_PATH", False])  # float32
    picture = check_image(
        detector.cfg, np.random.default_rng(1).integers(0, 255, (240, 100, 3), np.uint8)
    )
    assert_agrees(module.detect(folder, picture), detect_with_source(detector, picture))


@pytest.mark.parametrize("name", STOCK_CAN)
def test_stock_detectron2_reproduces_the_model(name, tmp_path):
    source = checkpoint_of(STOCK_CAN[name], tmp_path)
    assert export(source, tmp_path / "out", "detectron2") > 10
    assert_agrees_at_another_size(source, stock_format, tmp_path / "out")


@pytest.mark.parametrize("name", STOCK_CANNOT)
def test_what_stock_cannot_express_is_refused_with_the_reason(name, tmp_path):
    with pytest.raises(UserError, match=f"{name}.*--format onnx"):
        export(checkpoint_of(STOCK_CANNOT[name], tmp_path), tmp_path / "out", "detectron2")
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize("name", STOCK_CAN | STOCK_CANNOT)
def test_onnx_covers_every_model(name, tmp_path):
    source = checkpoint_of((STOCK_CAN | STOCK_CANNOT)[name], tmp_path)
    assert export(source, tmp_path / "out", "onnx") > 10
    assert_agrees_at_another_size(source, onnx_format, tmp_path / "out")


@CLASSIFIER_REGISTRY.register()
class NotInStock(Linear):
    pass


@ROI_HEADS_REGISTRY.register()
class ScoringAnew(BatchedROIHeads):
    def score(self, *arguments):
        return super().score(*arguments)


@pytest.mark.parametrize(
    ("key", "name", "kind"),
    [
        (f"{BOX}.CLASSIFIER.NAME", "NotInStock", "detectron2"),
        ("MODEL.ROI_HEADS.NAME", "ScoringAnew", "onnx"),
    ],
)
def test_a_registered_component_that_would_be_lost_is_named(key, name, kind, tmp_path):
    with pytest.raises(UserError, match=f"{key} {name}"):
        export(checkpoint_of({key: name}, tmp_path), tmp_path / "out", kind)


def test_an_export_that_disagrees_is_not_kept(tmp_path, monkeypatch):
    detect = stock_format.detect
    monkeypatch.setattr(
        stock_format, "detect", lambda *a: replace(detect(*a), boxes=detect(*a).boxes + 1)
    )
    with pytest.raises(UserError, match="was not kept"):
        export(checkpoint_of({}, tmp_path), tmp_path / "out", "detectron2")
    assert not any((tmp_path / "out").iterdir())


WITHOUT_LONGTAIL = """
import json, sys
sys.modules["longtail"] = None
import cv2, onnxruntime
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor

picture = cv2.imread("picture.png")
cfg = get_cfg()
cfg.merge_from_file("config.yaml")
cfg.MODEL.DEVICE = "cpu"
found = DefaultPredictor(cfg)(picture)["instances"]
session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
boxes, classes, scores, masks = session.run(None, {"image": picture[..., ::-1].copy()})
both = [(found.pred_boxes.tensor, found.pred_classes, found.scores), (boxes, classes, scores)]
print(json.dumps([[part.tolist() for part in one] for one in both]))
"""


@pytest.mark.parametrize("scale", [1, 0.7, 3.3])
def test_both_exports_work_where_longtail_is_never_imported(scale, learned_run, tmp_path):
    picture = cv2.imread(learned_run.parent / "data" / "images" / "val_00002.jpg")
    cv2.imwrite(tmp_path / "picture.png", cv2.resize(picture, None, fx=scale, fy=scale))
    for kind in ("detectron2", "onnx"):
        main(["export", str(learned_run), "--output", str(tmp_path), "--format", kind])
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_LONGTAIL], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    expected = Detector.load(learned_run, ["FAST_PATH", False])(tmp_path / "picture.png", 0.8)
    # Each has a resize of its own, which may round a pixel the other way.
    tolerance = 1e-3 if scale == 1 else 0.5 * scale
    for boxes, classes, scores in json.loads(done.stdout):
        order = torch.cdist(
            expected.pred_boxes.tensor, torch.tensor(boxes[: len(expected) + 1])
        ).argmin(1)
        assert len(order) and torch.tensor(classes)[order].equal(expected.pred_classes)
        torch.testing.assert_close(
            torch.tensor(boxes)[order], expected.pred_boxes.tensor, atol=tolerance, rtol=0
        )
        torch.testing.assert_close(
            torch.tensor(scores)[order], expected.scores, atol=min(tolerance, 0.05), rtol=0
        )
    assert json.loads(onnx.load(tmp_path / "model.onnx").metadata_props[0].value)[0] == "red disc"


def test_onnx_gives_empty_arrays_when_nothing_is_found(learned_run, tmp_path):
    picture = learned_run.parent / "data" / "images" / "val_00002.jpg"
    export(
        str(learned_run), tmp_path, "onnx", str(picture), ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.8]
    )
    found = onnx_format.detect(tmp_path, np.full((50, 70, 3), 200, np.uint8))
    assert found.boxes.shape == (0, 4) and found.masks.shape == (0, 14, 14)


def test_onnx_metadata_has_the_checkpoints_thresholds(tmp_path):
    source = checkpoint_of({"MODEL.MASK_ON": False}, tmp_path)
    thresholds = dict(zip("fedcba", (0.6, 0.5, 0.4, 0.3, 0.2, 0.1), strict=True))
    torch.save(torch.load(source) | {"thresholds": thresholds}, source)
    export(source, tmp_path, "onnx")
    metadata = {prop.key: prop.value for prop in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(metadata["thresholds"]) == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
