"""Every method and architecture, alone and combined, at a small size."""

import itertools
import re
import subprocess
import sys

import pytest
import torch
from helpers import (
    CLASSES,
    ROOT,
    assert_reads_nothing_back,
    batch_of,
    enliven,
    random_record,
    read_json,
    run_smoke,
    smoke_arguments,
    tiny_config,
    weights_of,
)
from test_classification import NAMES

from longtail.config import load_config, validate
from longtail.config.loading import recipes
from longtail.modeling import LongTailRCNN
from longtail.mosaicos.joint_training import DomainClassifier, SelfTraining

LOSS, SHARING = "MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME", "MODEL.ROI_BOX_HEAD.SHARING"
CASCADE = {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads", f"{SHARING}.ALPHA": 0.5}
SHARINGS = [{"ALPHA": 0.5}, {"GROUP_BY": "count", "NUM_GROUPS": 2}, {"MERGE": ["rc"]}, {}]
PARTS = [name for name in recipes() if name.startswith("parts/")]


def test_every_shipped_config_is_valid():
    for name in set(recipes()) - set(PARTS):
        validate(load_config(name))


def test_every_recipe_is_in_the_docs_and_every_one_there_exists():
    text = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    named = set(
        re.findall(r"`((?:lvis_v1|lvis_v0\.5|coco|coco_lt|parts|realtail)/[\w./]*\w)`", text)
    )
    assert named == {name for name in recipes() if "/" in name}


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


def small_run(part, shapes, folder, settings=None):
    """The part on top of the smoke model, with every stage cut to two steps."""
    folder.mkdir(exist_ok=True)
    (folder / "base.yaml").write_text("_BASE_: smoke\nSTAGES: {}\n")
    (folder / "part.yaml").write_text(f"_BASE_: [base.yaml, {part}]\n")
    cfg = load_config(str(folder / "part.yaml"))
    short = {
        "MODEL.WEIGHTS": "",
        "SOLVER.MAX_ITER": 2,
        "SOLVER.BASE_LR": 1e-4,
        "PSEUDO_LABELS.THRESHOLD": 0,
    }
    for name in cfg.STAGES:
        short |= {f"STAGES.{name}.SOLVER.MAX_ITER": 2}
    return run_smoke(
        shapes, folder / "run", short | (settings or {}), "--config-file", str(folder / "part.yaml")
    )


# Left out: two whole models, a dataset, and two that have tests of their own.
LEFT_OUT = {f"parts/{name}" for name in ("r50_fpn", "r18_small", "realtail", "crt", "tfa")}


@pytest.mark.parametrize("part", sorted(set(PARTS) - LEFT_OUT))
def test_each_part_trains_and_evaluates(part, shapes, tmp_path, no_report):
    narrow = {"MODEL.RESNETS.WIDTH_PER_GROUP": 1} if "x101" in part else {}
    run = small_run(part, shapes, tmp_path, narrow)
    (scores,) = read_json(run / "results.json").values()
    assert 0 <= scores["bbox"]["AP"] <= 100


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


def changed_between(first, second):
    first, second = weights_of(first), weights_of(second)
    return {key for key in first if not first[key].equal(second[key])}


def test_crt_retrains_a_new_classifier_and_nothing_else(shapes, tmp_path, no_report):
    run = small_run("parts/crt", shapes, tmp_path)
    prefix = "roi_heads.box_predictor.cls_score."
    assert changed_between(run / "base", run) == {prefix + "weight", prefix + "bias"}
    before, after = (weights_of(path)[prefix + "weight"].flatten() for path in (run / "base", run))
    assert torch.cosine_similarity(before, after, 0).abs() < 0.3


def test_tfas_rare_stage_leaves_the_other_classes_alone(shapes, tmp_path, no_report):
    run = small_run("parts/tfa", shapes, tmp_path)
    before, after = (
        weights_of(run / name)["roi_heads.box_predictor.cls_score.weight"]
        for name in ("base", "rare")
    )
    is_rare = [
        count <= 10 for count in torch.load(run / "model_final.pth")["classes"]["image_counts"]
    ]
    assert (before != after).any(1).tolist()[:-1] == is_rare and not all(is_rare)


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


def test_the_docs_example_of_a_new_loss_runs(shapes, tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.S)[1]
    assert len(code.splitlines()) < 25
    (tmp_path / "focal.py").write_text(code)
    arguments = smoke_arguments(shapes, tmp_path / "run", {LOSS: "Focal", "STAGES": "{}"})
    subprocess.run([sys.executable, tmp_path / "focal.py", "train", *arguments], check=True)
    assert (tmp_path / "run" / "results.json").exists()
