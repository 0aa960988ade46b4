"""The losses, sharings and architectures, alone and combined, at a small size."""

import itertools

import pytest
import torch
from helpers import (
    CLASSES,
    assert_reads_nothing_back,
    batch_of,
    enliven,
    random_record,
    tiny_config,
)

from longtail.modeling import CLASSIFICATION_LOSS_REGISTRY, LongTailRCNN

LOSS, SHARING = "MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME", "MODEL.ROI_BOX_HEAD.SHARING"
CASCADE = {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads", f"{SHARING}.ALPHA": 0.5}
SHARINGS = [{"ALPHA": 0.5}, {"GROUP_BY": "count", "NUM_GROUPS": 2}, {"MERGE": ["rc"]}, {}]
NAMES = sorted(
    name for name, kind in CLASSIFICATION_LOSS_REGISTRY if kind.__module__.startswith("longtail.")
)


@pytest.mark.parametrize(("loss", "sharing"), list(itertools.product(NAMES, SHARINGS)), ids=str)
def test_every_loss_with_every_sharing(loss, sharing):
    cfg = tiny_config({LOSS: loss, SHARING: sharing, "MODEL.ROI_MASK_HEAD.SHARING": sharing})
    model, inputs = LongTailRCNN(cfg, CLASSES), [random_record(64, 64, 3)]
    sum(model(inputs).values()).backward()
    assert all(p.grad.isfinite().all() for p in model.roi_heads.parameters())
    assert len(model.eval()(inputs)[0]["instances"]) > 0


@pytest.mark.parametrize(
    "settings",
    [
        *({LOSS: name} for name in NAMES),
        CASCADE
        | {
            LOSS: "Seesaw",
            "MODEL.ROI_BOX_HEAD.COSINE_SCALE": 20,
            "MODEL.ROI_MASK_HEAD.COSINE_SCALE": 20,
        },
        {"INPUT.MOSAIC.TEACH": "classifier"},
        {"MODEL.REFINER.ENABLED": True},
        {"MODEL.SELF_TRAINING.ENABLED": True, "MODEL.ADVERSARIAL.ENABLED": True},
        {
            "MODEL.BACKBONE.NAME": "build_timm_fpn_backbone",
            "MODEL.TIMM": {"NAME": "swin_tiny_patch4_window7_224", "DROP_PATH": 0.1},
        },
        {
            "MODEL.TIMM.NAME": "test_vit",
            "MODEL.BACKBONE": {"NAME": "build_vit_pyramid_backbone", "FREEZE_AT": 0},
        },
    ],
    ids=lambda settings: str(next(iter(settings.values()))),
)
def test_no_method_reads_back(settings):
    assert_reads_nothing_back(tiny_config(settings))


def test_sharing_acts_in_every_stage_of_a_cascade():
    model = enliven(LongTailRCNN(tiny_config(CASCADE), CLASSES))
    sum(model([random_record(96, 96, 20)]).values()).backward()
    for predictor in model.roi_heads.box_predictor:
        assert (
            predictor.bbox_pred.shared_weight.grad.any() and predictor.bbox_pred.weight.grad.any()
        )


def test_affine_norms_learn_while_their_statistics_stay():
    model = LongTailRCNN(tiny_config({"MODEL.RESNETS.TRAIN_AFFINE": True}))
    sum(model([random_record(64, 64, 3)]).values()).backward()
    resnet = model.backbone.bottom_up
    assert (
        resnet.res3[0].conv1.norm.weight.grad.any()
        and not resnet.res3[0].conv1.norm.running_mean.any()
    )
    assert not resnet.res2[0].conv1.norm.weight.requires_grad


def test_the_oracle_reports_only_true_classes_on_their_objects():
    model = LongTailRCNN(
        tiny_config(
            {
                "TEST.ORACLE_CLASSES": True,
                "MODEL.RPN.PRE_NMS_TOPK_TEST": 500,
                "MODEL.RPN.POST_NMS_TOPK_TEST": 500,
            }
        )
    )
    batch = batch_of((96, 96, 4))
    found = model.eval().detect(batch)
    assert found.valid.any() and set(found.classes[found.valid].tolist()) <= set(
        batch.classes[0].tolist()
    )


def test_uncapped_detection_equals_detection_with_a_cap_that_is_never_reached():
    settings = {"TEST.DETECTIONS_PER_IMAGE": 10_000, "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.05}
    model = enliven(
        LongTailRCNN(tiny_config(settings | {"MODEL.RPN.POST_NMS_TOPK_TEST": 60}))
    ).eval()
    batch = batch_of((96, 96, 0), (70, 96, 0))
    capped, uncapped = model.detect(batch), model.detect(batch, torch.full((2, 6), 0.05))
    for image in range(2):
        a, b = (found.instances(image, (96, 96)) for found in (capped, uncapped))
        b = b[b.scores.argsort(descending=True)]
        assert len(a) > 20 and a.pred_classes.equal(b.pred_classes)
        torch.testing.assert_close(
            (a.pred_boxes.tensor, a.pred_masks), (b.pred_boxes.tensor, b.pred_masks)
        )
