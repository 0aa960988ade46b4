"""Loading a checkpoint into a model with more, fewer or reordered classes."""

import pytest
import torch
from detectron2.layers import ShapeSpec
from helpers import CLASSES, tiny_config

from longtail.checkpoint.matching import load_weights
from longtail.checkpoint.saving import make_checkpoint
from longtail.checkpoint.weight_files import from_checkpoint, read_weights
from longtail.errors import UserError
from longtail.modeling import BoxPredictor, LongTailRCNN
from longtail.modeling.losses import CLASSIFICATION_LOSS_REGISTRY
from longtail.modeling.rcnn.mask_head import MaskHead
from longtail.modeling.sharing import SharedLinear
from longtail.structures.classes import Category, Classes

LOSS = "MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME"
SHARINGS = {
    "none": {},
    "cab": {"SHARING.ALPHA": 0.5},
    "count": {"SHARING": {"GROUP_BY": "count", "NUM_GROUPS": 3}},
    "merge": {"SHARING": {"MERGE": "r", "ALPHA": 0.2}},
    "agnostic": {"CLS_AGNOSTIC_BBOX_REG": True},
}


def classes_named(names):
    """Those of CLASSES keep their counts, and any other is frequent."""
    places = [max("abcdef".find(name), 0) for name in names]
    columns = (CLASSES.image_counts, CLASSES.instance_counts, CLASSES.mean_scales)
    counts = ([column[place] for place in places] for column in columns)
    return Classes([Category(n, name) for n, name in enumerate(names)], *counts, CLASSES.num_images)


def build(classes, settings):
    """Two box predictors, as in a cascade, and a mask predictor."""
    cfg = tiny_config(settings)
    predictors = [BoxPredictor(cfg, ShapeSpec(channels=8), classes) for _ in range(2)]
    parts = {"box": torch.nn.ModuleList(predictors), "mask_head": MaskHead(cfg, 4, classes)}
    return cfg, torch.nn.ModuleDict({"roi_heads": torch.nn.ModuleDict(parts)})


def transfer(saved, new, settings, new_settings=None, exactly=False):
    cfg, source = build(saved, settings)
    for name, value in source.state_dict().items():
        if not name.endswith(("heads", "alpha")):
            value.copy_(torch.rand(value.shape) * (1 if value.is_floating_point() else 100))
    weights = from_checkpoint("saved", make_checkpoint(source, cfg, saved, "train", 1))
    _, target = build(new, settings if new_settings is None else new_settings)
    load_weights(target, weights, new, exactly)
    return source["roi_heads"], target["roi_heads"]


def assert_same_shared_outputs(source, saved, target, new):
    pairs = zip(source.modules(), target.modules(), strict=True)
    layers = [pair for pair in pairs if isinstance(pair[0], SharedLinear)]
    known = [name for name in new.names if name in saved.names]
    assert len(layers) == 3
    for before, after in layers:
        x = torch.randn(len(known), 2, 8)
        outputs = [
            layer(x, torch.tensor([classes.names.index(name) for name in known]))
            for layer, classes in ((before, saved), (after, new))
        ]
        torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("loss", sorted(dict(CLASSIFICATION_LOSS_REGISTRY)))
def test_reordered_classes_keep_their_scores_under_every_loss(loss):
    source, target = transfer(CLASSES, classes_named("fdbace"), {LOSS: loss}, exactly=True)
    x = torch.randn(1, 5, 8)
    for before, after in zip(source["box"], target["box"], strict=True):
        torch.testing.assert_close(after.scores(x), before.scores(x)[..., [5, 3, 1, 0, 2, 4]])


@pytest.mark.parametrize("loss", ["CrossEntropy", "Seesaw", "EQLv2", "Sigmoid", "BAGS"])
def test_a_new_class_that_never_wins_changes_no_score(loss):
    source, target = transfer(CLASSES, classes_named("fexdcba"), {LOSS: loss})
    before, after, x = source["box"][1], target["box"][1], torch.randn(1, 5, 8)
    (new_row,) = (after.cls_score.bias <= 0).nonzero()  # the saved biases are all positive
    after.cls_score.bias.data[new_row] = -1e4
    torch.testing.assert_close(after.scores(x)[..., [6, 5, 4, 3, 1, 0]], before.scores(x))


def test_bags_follows_a_class_whose_count_moves_it_to_another_group():
    recounted = Classes(CLASSES.categories, [1] * 6, CLASSES.instance_counts[::-1], [1.0] * 6, 9)
    source, target = transfer(CLASSES, recounted, {LOSS: "BAGS"})
    rows = [
        heads["box"][0].cls_score.weight[heads["box"][0].classification.column + 2]
        for heads in (source, target)
    ]
    assert rows[0].equal(rows[1])


def test_class_rows_carry_over_to_another_loss():
    source, target = transfer(CLASSES, classes_named("ca"), {}, {LOSS: "Seesaw"})
    assert target["box"][0].cls_score.weight[:2].equal(source["box"][0].cls_score.weight[[2, 0]])


@pytest.mark.parametrize(("saved", "new"), [("abcdef", "exb"), ("ab", "ba"), ("b", "ab")])
def test_loss_statistics_follow_their_classes(saved, new):
    for loss, statistic in (("Seesaw", "seen"), ("EQLv2", "gradients")):
        models = transfer(classes_named(saved), classes_named(new), {LOSS: loss})
        before, after = (getattr(heads["box"][1].classification, statistic) for heads in models)
        for label, name in enumerate(new):
            expected = before[..., saved.find(name)] * (name in saved)
            assert after[..., label].equal(expected)
        assert after[..., len(new) :].equal(before[..., len(saved) :])  # the background


@pytest.mark.parametrize("sharing", SHARINGS)
def test_regressors_and_mask_predictors_follow_their_classes(sharing):
    settings = {"MODEL.ROI_BOX_HEAD": SHARINGS[sharing], "MODEL.ROI_MASK_HEAD.SHARING.ALPHA": 0.5}
    # Another number of classes would cluster the known ones differently.
    for names in ["fdbace"] if sharing == "count" else ["fdbace", "xfedcba", "eb"]:
        new = classes_named(names)
        source, target = transfer(CLASSES, new, settings)
        assert_same_shared_outputs(source, CLASSES, target, new)


@pytest.mark.parametrize("sharing", ["none", "count", "agnostic"])
def test_classes_and_sharing_can_change_together(sharing):
    new, head = classes_named("fxba"), "MODEL.ROI_BOX_HEAD"
    source, target = transfer(CLASSES, new, {head: SHARINGS[sharing]}, {head: SHARINGS["cab"]})
    assert_same_shared_outputs(source, CLASSES, target, new)


def test_a_new_class_starts_from_the_class_agnostic_regressor():
    source, target = transfer(CLASSES, classes_named("xa"), {"MODEL.ROI_BOX_HEAD": SHARINGS["cab"]})
    assert target["box"][0].bbox_pred.weight[:4].equal(source["box"][0].bbox_pred.shared_weight)


def test_an_unknown_class_is_refused_where_the_weights_must_fit_exactly():
    with pytest.raises(UserError, match="does not know the classes: x"):
        transfer(CLASSES, classes_named("ax"), {}, exactly=True)


def test_every_stage_of_a_cascade_keeps_its_classes():
    cfg, new = tiny_config({"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"}), classes_named("fdbace")
    source, target = LongTailRCNN(cfg, CLASSES), LongTailRCNN(cfg, new)
    weights = from_checkpoint("saved", make_checkpoint(source, cfg, CLASSES, "train", 1))
    load_weights(target, weights, new, exactly=True)
    stages = zip(source.roi_heads.box_predictor, target.roi_heads.box_predictor, strict=True)
    for before, after in stages:
        assert after.cls_score.weight.equal(before.cls_score.weight[[5, 3, 1, 0, 2, 4, 6]])
        assert after.bbox_pred.weight[:4].equal(before.bbox_pred.weight[20:])


def test_weights_can_be_a_runs_folder(smoke_run, tmp_path):
    assert read_weights(str(smoke_run)).source == str(smoke_run / "model_final.pth")
    with pytest.raises(UserError, match=r"has no model_final\.pth"):
        read_weights(str(tmp_path))
