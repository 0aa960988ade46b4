"""Models that only follow detectron2's contract."""

import numpy as np
import pytest
import torch
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    ROI_HEADS_REGISTRY,
    GeneralizedRCNN,
    StandardROIHeads,
)
from detectron2.structures import BitMasks, PolygonMasks
from detectron2.utils.events import EventStorage
from helpers import (
    CLASSES,
    assert_same_weights,
    batch_of,
    enliven,
    random_record,
    read_json,
    run_smoke,
    tiny_config,
    weights_of,
)

from longtail import Detector
from longtail.checkpoint.matching import load_weights
from longtail.checkpoint.saving import make_checkpoint
from longtail.checkpoint.weight_files import from_checkpoint
from longtail.config import validate
from longtail.errors import UserError
from longtail.modeling import LongTailRCNN, build_model
from longtail.ops.outlines import bitmap_edges
from longtail.structures.batch import Sample, collate
from longtail.structures.classes import Classes
from longtail.structures.records import records_from_batch

pytestmark = pytest.mark.usefixtures("no_report")


@ROI_HEADS_REGISTRY.register()
class OutsideHeads(StandardROIHeads):
    pass


@META_ARCH_REGISTRY.register()
class OutsideRCNN(GeneralizedRCNN):
    def forward(self, inputs):
        return super().forward(inputs)


HEADS = {"MODEL.ROI_HEADS.NAME": "OutsideHeads", "MODEL.ROI_BOX_HEAD.SHARING.ALPHA": 0}
RETINANET = {
    "MODEL.META_ARCHITECTURE": "RetinaNet",
    "MODEL.BACKBONE.NAME": "build_retinanet_resnet_fpn_backbone",
    "MODEL.MASK_ON": False,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[8], [16], [32], [64], [128]],
    # In bf16, oneDNN gives a strided convolution of a map one cell wide a random weight gradient.
    "INPUT": {"MIN_SIZE_TRAIN": [96, 128], "MAX_SIZE_TRAIN": 192},
    "MODEL.RETINANET": {"NUM_CONVS": 1, "SCORE_THRESH_TEST": 0, "TOPK_CANDIDATES_TEST": 20},
    "MODEL.ROI_BOX_HEAD.SHARING.ALPHA": 0,
}


@pytest.mark.parametrize("model", [RETINANET, HEADS], ids=["RetinaNet", "RoI heads"])
def test_it_trains_resumes_exactly_evaluates_and_predicts(model, shapes, tmp_path):
    settings = model | {"STAGES.scenes": False, "STAGES.mosaic.SOLVER.MAX_ITER": 2}
    whole = run_smoke(shapes, tmp_path / "whole", settings)
    stopped = {"STAGES.base.SOLVER.MAX_ITER": 3, "STAGES.mosaic": False}
    run_smoke(shapes, tmp_path / "parts", settings | stopped)
    assert_same_weights(run_smoke(shapes, tmp_path / "parts", settings, "--resume"), whole)
    names = weights_of(whole)
    assert ("python_state.loss_normalizer" in names) == (model is RETINANET)
    assert "backbone.bottom_up.stem.conv1.weight" in names

    results = read_json(whole / "results.json")
    assert set(*results.values()) == ({"bbox"} if model is RETINANET else {"bbox", "segm"})
    run_smoke(shapes, tmp_path / "again", settings | {"MODEL.WEIGHTS": whole}, "--eval-only")
    assert read_json(tmp_path / "again" / "results.json") == results
    assert len(Detector.load(whole)(shapes / "images" / "val_00001.jpg", threshold=0)) > 0


def test_the_losses_are_those_of_the_model_on_detectron2s_own_input():
    model = enliven(build_model(tiny_config(HEADS), CLASSES))
    shapes = [(64, 90, 3), (50, 64, 2)]
    torch.manual_seed(1)
    adapted = model.losses(batch_of(*shapes))
    torch.manual_seed(1)
    with EventStorage():
        own = model.network([random_record(*shape, seed) for seed, shape in enumerate(shapes)])
    torch.testing.assert_close(adapted, own)


@pytest.mark.parametrize("settings", [HEADS, {"MODEL.META_ARCHITECTURE": "OutsideRCNN"}])
def test_the_detections_are_the_batched_models(settings):
    batched = enliven(LongTailRCNN(tiny_config())).eval()
    adapted, batch = build_model(tiny_config(settings), CLASSES).eval(), batch_of((64, 96, 0))
    adapted.network.load_state_dict(batched.state_dict())
    ours, theirs = (model.detect(batch).instances(0, (64, 96)) for model in (batched, adapted))
    ours = ours[ours.pred_boxes.nonempty()] if len(theirs) < len(ours) else ours
    torch.testing.assert_close(theirs.pred_boxes.tensor, ours.pred_boxes.tensor, atol=0.01, rtol=0)
    assert theirs.pred_classes.equal(ours.pred_classes) and theirs.pred_masks.any()


def test_masks_come_in_the_format_that_is_asked_for_or_that_they_have():
    batch, bitmap = batch_of((64, 64, 2)), np.tri(8, dtype=bool)
    for name, kind in (("polygon", PolygonMasks), ("bitmask", BitMasks)):
        assert isinstance(records_from_batch(batch, name)[0]["instances"].gt_masks, kind)
    image, box = np.zeros((8, 8, 3), np.uint8), np.array([[0, 0, 8, 8]])
    batch = collate([Sample(image, box, np.array([0]), [bitmap_edges(bitmap)])], 32)
    masks = records_from_batch(batch, "polygon")[0]["instances"].gt_masks
    assert np.array_equal(masks.tensor[0], bitmap)


@pytest.mark.parametrize("settings", [RETINANET, HEADS], ids=["RetinaNet", "RoI heads"])
def test_classes_go_by_name(settings):
    cfg = tiny_config(settings | {"MODEL.RETINANET.IN_FEATURES": ["p3", "p4", "p5", "p6", "p7"]})
    first, batch = enliven(build_model(cfg, CLASSES)).eval(), batch_of((64, 96, 0))
    backwards = Classes.uncounted(CLASSES.categories[::-1])
    second = build_model(cfg, backwards).eval()
    weights = from_checkpoint("", make_checkpoint(first.network, cfg, CLASSES, "train", 1))
    load_weights(second.network, weights, backwards, exactly=True)
    before, after = first.detect(batch), second.detect(batch)
    assert (before.classes + after.classes == len(CLASSES) - 1).all()
    torch.testing.assert_close(after.boxes, before.boxes)
    torch.testing.assert_close(after.masks, before.masks)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("MODEL.ROI_BOX_HEAD.SHARING.ALPHA", 0.5),
        ("MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME", "Seesaw"),
        ("MODEL.LOSSES", ["cls"]),
        ("MODEL.MASK_ON", True),
        ("MODEL.META_ARCHITECTURE", "SemanticSegmentor"),
        ("TEST.NORCAL_GAMMA", 0.5),
        ("TEST.METRICS", ["fixed"]),
    ],
)
def test_keys_that_it_would_ignore_are_refused(key, value):
    validate(tiny_config(RETINANET))
    with pytest.raises(UserError, match=key):
        validate(tiny_config(RETINANET | {key: value}))
