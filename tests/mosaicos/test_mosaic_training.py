"""Training on mosaics: in a stage of their own, or beside scenes."""

import re

import pytest
import torch
from helpers import (
    CLASSES,
    batch_of,
    changed_between,
    enliven,
    run_smoke,
    tiny_config,
)

from longtail.modeling import LongTailRCNN
from longtail.mosaicos.joint_training import DomainClassifier, SelfTraining

LOSS, SHARING = "MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME", "MODEL.ROI_BOX_HEAD.SHARING"
CASCADE = {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads", f"{SHARING}.ALPHA": 0.5}


@pytest.mark.parametrize("heads", [{}, CASCADE], ids=["standard", "cascade"])
def test_mosaics_can_teach_the_classifier_alone(heads):
    cfg = tiny_config(heads | {"INPUT.MOSAIC.TEACH": "classifier"})
    model, batch = enliven(LongTailRCNN(cfg, CLASSES)), batch_of((64, 64, 3), (64, 64, 3))

    def losses(*is_mosaic):
        torch.manual_seed(1)
        found = model(batch._replace(localizes=~torch.tensor(is_mosaic)))
        return {name: loss for name, loss in found.items() if name != "loss_mask"}

    first, second, mosaics = losses(False, True), losses(True, False), losses(True, True)
    for name, whole in losses(False, False).items():
        if name.startswith("loss_cls"):
            assert first[name] == second[name] == mosaics[name] == whole
        else:
            assert mosaics[name] == 0
            torch.testing.assert_close(first[name] + second[name], whole)
    assert first["loss_rpn_loc"] > 0 and second["loss_rpn_loc"] > 0


def test_a_stage_of_such_mosaics_leaves_the_other_heads_alone(shapes, tmp_path, no_report):
    run = run_smoke(shapes, tmp_path, {"INPUT.MOSAIC.TEACH": "classifier", "STAGES.scenes": False})
    changed = " ".join(changed_between(run / "base", run))
    assert "cls_score" in changed and not re.search("bbox_pred|rpn_head|mask_head", changed)


@pytest.mark.parametrize(
    "settings",
    [
        {"INPUT.MOSAIC.GRID": [1, 1], "INPUT.MOSAIC.BOXES": "whole"},
        {"INPUT.MOSAIC.GRID": [3, 3], "INPUT.MOSAIC.SAME_CLASS": True},
        {"INPUT.MOSAIC.BOXES": "calibrated-relabelled", "PSEUDO_LABELS.THRESHOLD": 0.01},
        {
            "INPUT.MOSAIC.BOXES": "lore",
            "PSEUDO_LABELS.LORE.CLASSIFIER": "{NAME: test_resnet, SIZE: 32, EPOCHS: 1}",
        },
        {f"STAGES.scenes.{LOSS}": "BalancedSoftmax"},
    ],
    ids=["1x1", "3x3", "D‡", "LORE", "balanced last stage"],
)
def test_each_variant_of_mosaicos_is_one_command(settings, shapes, smoke_run, tmp_path, no_report):
    run = run_smoke(shapes, tmp_path, settings)
    assert not changed_between(run / "base", smoke_run / "base") and changed_between(run, smoke_run)


def test_a_mosaic_stage_leaves_the_mask_head_and_the_statistics(shapes, tmp_path, no_report):
    run = run_smoke(shapes, tmp_path, {LOSS: "Seesaw"})
    changed = changed_between(run / "base", run / "mosaic")
    assert changed and not any("mask_head" in key or "seen" in key for key in changed)
    assert "roi_heads.box_predictor.classification.seen" in changed_between(run / "mosaic", run)


def test_a_stage_trains_only_what_its_losses_reach(shapes, tmp_path, no_report):
    run = run_smoke(shapes, tmp_path, {"STAGES.mosaic.MODEL.LOSSES": "cls"})
    changed = changed_between(run / "base", run / "mosaic")
    assert any("cls_score" in key for key in changed)
    assert not any("bbox_pred" in key or "rpn_head" in key for key in changed)


def test_self_training_scales_the_pseudo_loss_to_the_human_one():
    balance, human, pseudo = (
        SelfTraining(weight=3, decay=0.5),
        torch.tensor(False),
        torch.tensor(True),
    )
    for first, second, ratio in ((2.0, 8.0, 2 / 8), (4.0, 4.0, 3 / 6)):
        mean = (
            balance(torch.tensor(first), human) * first
            + balance(torch.tensor(second), pseudo) * second
        ) / 2
        assert mean.item() == pytest.approx((first + 3 * ratio * second) / 4)


def test_the_domain_classifier_sends_the_features_the_wrong_way():
    classifier, x = (
        DomainClassifier(4, 8, weight=0.1, ramp=10),
        torch.randn(2, 4, 3, 3, requires_grad=True),
    )
    is_mosaic = torch.tensor([True, False])
    loss = classifier([x], 2, torch.tensor([[12, 12]] * 2), is_mosaic, torch.tensor(0.2))
    targets = is_mosaic.float()[:, None, None, None].expand(2, 1, 3, 3)
    plain = torch.nn.functional.binary_cross_entropy_with_logits(classifier.layers(x), targets)
    strength = 0.1 * torch.tensor(1.0).tanh()
    torch.testing.assert_close(
        torch.autograd.grad(loss, x)[0], -strength * torch.autograd.grad(plain, x)[0]
    )
