"""The classification methods, against figures from their authors' implementations."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from helpers import CLASSES, ROOT, read_json, tiny_config

from longtail.config import get_cfg
from longtail.modeling import (
    CLASSIFICATION_LOSS_REGISTRY,
    BoxPredictor,
    Labels,
    SharedLinear,
    Sharing,
)
from longtail.modeling.classifiers import Linear
from longtail.modeling.losses import build_classification_loss

NAMES = [name for name, _ in CLASSIFICATION_LOSS_REGISTRY]
GOLDEN = {"Seesaw": "seesaw", "ECM": "ecm", "EQLv2": "eqlv2", "EQL": "eql", "BAGS": "bags"}
GOLDEN["BALMS"] = "balanced_softmax"


def golden(name):
    return read_json(ROOT / "tests" / "golden" / f"{name}.json")


def build(name, classes=CLASSES, **arguments):
    node = get_cfg().MODEL.ROI_BOX_HEAD.CLS_LOSS
    node.NAME = name
    node.get(name.upper(), {}).update(arguments)
    return build_classification_loss(node, classes)


def labelled(classes, valid=None, counted=None):
    classes = torch.as_tensor(classes)
    valid = torch.ones_like(classes, dtype=torch.bool) if valid is None else valid
    return Labels(classes, valid, valid if counted is None else counted)


def assert_near(ours, theirs):
    torch.testing.assert_close(ours.double(), torch.tensor(theirs).double(), atol=2e-6, rtol=1e-6)


@pytest.mark.parametrize("name", GOLDEN)
def test_value_gradient_state_and_scores(name):
    reference = golden(GOLDEN[name])
    image_counts = reference["hyper"].get("image_counts", CLASSES.image_counts)
    method = build(name, replace(CLASSES, image_counts=image_counts))
    for step in reference["steps"]:
        logits = torch.tensor(step["logits"], dtype=torch.float64, requires_grad=True)
        assert logits.shape[1] == 6 + method.extra_logits
        if name == "BAGS":
            kept = torch.tensor(step["group_sample_mask"])[1:].bool()
            members = torch.tensor(step["group_targets"])[1:] > 0
            drawn = type(method).draw(method, members, torch.ones(16, dtype=torch.bool))
            assert drawn.sum(1).equal(kept.sum(1)) and drawn[members].all()
            method.draw = lambda *_, kept=kept: kept
        loss = method(logits, labelled(step["labels"]))
        assert_near(loss, step["loss"])
        assert_near(torch.autograd.grad(loss, logits)[0], step["grad_logits"])
        assert_near(method.scores(logits.detach()), [row[:6] for row in step["test_scores"]])
        if name == "Seesaw":
            assert_near(method.seen, step["state_after"]["counts"])
        if name == "EQLv2":
            assert_near(
                method.gradients, [step["state_after"][key] for key in ("pos_grad", "neg_grad")]
            )


def test_cosine_classifier():
    case = golden("seesaw")["cosine_linear"]
    weight = torch.tensor(case["weight"])
    cfg = tiny_config({"MODEL.ROI_BOX_HEAD.COSINE_SCALE": case["temperature"]})
    layer = Linear(cfg, weight.shape[1], len(weight), 0)
    layer.load_state_dict({"weight": weight, "bias": torch.tensor(case["bias"])})
    torch.testing.assert_close(layer(torch.tensor(case["input"])), torch.tensor(case["output"]))


def test_cosine_mask_predictor():
    case = golden("seesaw")["cosine_conv1x1"]
    x, weight, expected = (torch.tensor(case[key]) for key in ("input", "weight", "output"))
    classes = replace(CLASSES, categories=(CLASSES.categories * 2)[: len(weight)])
    layer = SharedLinear((x.shape[1], 1, 1), 1, classes, Sharing(), case["temperature"])
    layer.load_state_dict(
        {"weight": weight.view_as(layer.weight), "bias": torch.tensor(case["bias"])}
    )
    for label in range(len(weight)):
        found = layer(x.flatten(2).transpose(1, 2), torch.full((len(x),), label))
        torch.testing.assert_close(found[..., 0], expected[:, label].flatten(1))


@pytest.mark.parametrize("name", NAMES)
def test_padding_changes_no_loss_and_no_state(name):
    plain, padded = build(name), build(name)
    logits, classes = (
        torch.randn(9, 6 + plain.extra_logits),
        torch.tensor([0, 5, 6, 2, 4, 6, 6, 6, 6]),
    )
    expected = plain(logits[:6], labelled(classes[:6]))
    torch.testing.assert_close(padded(logits, labelled(classes, torch.arange(9) < 6)), expected)
    torch.testing.assert_close(padded.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", ["Seesaw", "EQLv2"])
def test_mosaics_do_not_enter_the_statistics(name):
    mixed, scenes = build(name), build(name)
    logits, classes = torch.randn(4, 6 + mixed.extra_logits), torch.tensor([0, 6, 5, 5])
    mixed(logits, labelled(classes, counted=torch.arange(4) < 2))
    scenes(logits[:2], labelled(classes[:2]))
    torch.testing.assert_close(mixed.state_dict(), scenes.state_dict())
    assert all(value.any() for value in mixed.state_dict().values())


def test_balanced_softmax_weights_each_exponential_by_its_class_size():
    logits, instances = torch.randn(1, 7), torch.tensor(CLASSES.instance_counts).float()
    weighted = logits[0].exp() * F.pad(instances / instances.mean(), (0, 1), value=1)
    loss = build("BalancedSoftmax")(logits, labelled([4]))
    torch.testing.assert_close(loss, -(weighted[4] / weighted.sum()).log())


def test_federated_loss_draws_absent_classes_by_the_root_of_their_size():
    method, labels = build("Federated", NUM_CLASSES=3), labelled([0, 6, 0])
    draws = torch.stack([method.draw(labels) for _ in range(3000)])
    assert draws[:, 0].all() and (draws.sum(1) == 2).all()
    roots = torch.tensor(CLASSES.image_counts[1:]).sqrt()
    torch.testing.assert_close(draws[:, 1:].float().mean(0), roots / roots.sum(), atol=0.03, rtol=0)


@pytest.mark.parametrize("name", ["Sigmoid", "EQL", "EQLv2", "Federated"])
def test_a_thousand_sigmoids_start_at_a_small_loss(name):
    cfg = tiny_config(
        {"MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME": name, "MODEL.ROI_HEADS.NUM_CLASSES": 1203}
    )
    predictor = BoxPredictor(cfg, ShapeSpec(channels=8))
    assert (
        predictor.classification(predictor.cls_score(torch.randn(2, 8)), labelled([3, 1203])) < 10
    )


def test_norcal_divides_each_exponential_and_leaves_the_backgrounds():
    predictor = BoxPredictor(
        tiny_config({"TEST.NORCAL_GAMMA": 0.6}), ShapeSpec(channels=8), CLASSES
    )
    x = torch.randn(1, 5, 8) * 50
    odds = predictor.cls_score(x).exp() / torch.tensor([*CLASSES.image_counts, 1]) ** 0.6
    torch.testing.assert_close(predictor.scores(x), (odds / odds.sum(-1, keepdim=True))[..., :6])
