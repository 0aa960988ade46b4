"""The batched model against detectron2's, on the same weights and samples."""

import pytest
import torch
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage
from helpers import assert_same_detections, batch_of, enliven, random_record, tiny_config

from longtail import ops
from longtail.modeling import BoxPredictor, LongTailRCNN

SETTINGS = {
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 256,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 300,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 300,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 400,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 128,
    "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": 14,
    "TEST.DETECTIONS_PER_IMAGE": 300,
}
VARIANTS = {
    "mask": {},
    "faster": {"MODEL.MASK_ON": False},
    "agnostic": {
        "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
        "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": True,
    },
    "cascade": {
        "MODEL.ROI_HEADS.NAME": "CascadeROIHeads",
        "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,  # all that stock's cascade allows
    },
    "giou": {
        "MODEL.RPN.BBOX_REG_LOSS_TYPE": "giou",
        "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": "giou",
    },
    "other keys": {
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.5, 2]],
        "MODEL.ANCHOR_GENERATOR.OFFSET": 0.5,
        "MODEL.FPN.FUSE_TYPE": "avg",
        "MODEL.PROPOSAL_GENERATOR.MIN_SIZE": 8,
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
        "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT": 2,
        "MODEL.ROI_BOX_HEAD.CONV_DIM": 8,
        "MODEL.ROI_BOX_HEAD.NUM_CONV": 1,
        "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 2,
        "MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA": 1,
        "MODEL.ROI_HEADS.NMS_THRESH_TEST": 0.05,
        "MODEL.ROI_HEADS.PROPOSAL_APPEND_GT": False,
        "MODEL.RPN.BBOX_REG_LOSS_WEIGHT": 0.5,
        "MODEL.RPN.LOSS_WEIGHT": 3,
        "MODEL.RPN.SMOOTH_L1_BETA": 0.11,
    },
}


def twins(settings):
    cfg = tiny_config(SETTINGS | settings)
    stock, ours = enliven(GeneralizedRCNN(cfg)), build_model(cfg)
    assert isinstance(ours, LongTailRCNN)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def records():
    return [random_record(200, 300, 5), random_record(160, 190, 0), random_record(250, 230, 700)]


def share_samples(monkeypatch, model, stock):
    """Makes stock draw the anchors and regions that we drew, if its own labels allow them."""
    drawn, draw = [], ops.sample

    def record(positive, negative, *counts):
        drawn.append((positive, negative, draw(positive, negative, *counts)))
        return drawn[-1][2]

    monkeypatch.setattr(ops, "sample", record)
    anchor_rows, region_rows = iter(range(99)), iter(range(99))

    def same_anchors(labels):
        row, (positive, negative, ours) = next(anchor_rows), drawn[0]
        assert (labels == 1).equal(positive[row]) and (labels == 0).equal(negative[row])
        index = ours.chosen[row, ours.valid[row]]
        return torch.full_like(labels, -1).index_copy_(0, index, labels[index])

    def same_regions(matched, labels, classes):
        row, (positive, negative, ours) = next(region_rows), drawn[1]
        real = positive[row] | negative[row]
        assert (labels == 1).equal(positive[row, real])
        index = (real.cumsum(0) - 1)[ours.chosen[row, ours.valid[row]]]
        classes = classes[matched] if len(classes) else matched
        return index, torch.where(labels == 1, classes, stock.roi_heads.num_classes)[index]

    # Anchors over padding tie, and the order of ties is not defined.
    proposed, propose = [], model.proposal_generator.propose
    model.proposal_generator.propose = lambda *args: proposed.append(propose(*args)) or proposed[0]

    def same_proposals(anchors, logits, deltas, sizes):
        return [
            Instances(size, proposal_boxes=Boxes(boxes[valid]), objectness_logits=logits[valid])
            for size, boxes, logits, valid in zip(sizes, *proposed[0], strict=True)
        ]

    stock.proposal_generator.predict_proposals = same_proposals
    stock.proposal_generator._subsample_labels = same_anchors
    stock.roi_heads._sample_proposals = same_regions


def gradients(model, losses):
    sum(losses.values()).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("variant", VARIANTS)
def test_losses_and_gradients(variant, monkeypatch):
    ours, stock = twins(VARIANTS[variant])
    share_samples(monkeypatch, ours, stock)
    our_losses = ours(records())
    with EventStorage():
        their_losses = stock(records())
    assert our_losses.keys() == their_losses.keys()
    for name, loss in their_losses.items():
        assert loss > 0.01
        assert our_losses[name].item() == pytest.approx(loss.item(), abs=1e-4), name
    our_gradients, their_gradients = gradients(ours, our_losses), gradients(stock, their_losses)
    assert our_gradients.keys() == their_gradients.keys()
    for name, gradient in their_gradients.items():
        assert (our_gradients[name] - gradient).norm() <= 2e-3 * gradient.norm(), name


@pytest.mark.parametrize("variant", ["mask", "other keys"])
@torch.no_grad()
def test_training_proposals(variant):
    ours, stock = twins(VARIANTS[variant])
    inputs = [random_record(192, 256, 3, seed) for seed in (1, 2)]
    images = stock.preprocess_image(inputs)
    with EventStorage():
        objects = [record["instances"] for record in inputs]
        expected, _ = stock.proposal_generator(images, stock.backbone(images.tensor), objects)
    maps, rpn = list(ours.backbone(images.tensor).values()), ours.proposal_generator
    found = rpn.propose(maps, rpn.anchors(maps), batch_of((192, 256, 0), (192, 256, 0)))
    for boxes, _, valid, theirs in zip(*found, expected, strict=True):
        assert valid.sum() == len(theirs)
        assert torch.cdist(boxes[valid], theirs.proposal_boxes.tensor, p=1).amin(0).max() < 0.01


def test_a_batch_with_no_objects(monkeypatch):
    ours, stock = twins({})
    share_samples(monkeypatch, ours, stock)
    losses = ours([random_record(64, 96, 0)])
    with EventStorage():
        expected = stock([random_record(64, 96, 0)])
    torch.testing.assert_close(losses, expected, atol=1e-4, rtol=0)
    assert all(gradient.isfinite().all() for gradient in gradients(ours, losses).values())


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_detections(variant):
    ours, stock = twins(VARIANTS[variant])
    for a, b in zip(ours.eval()(records()), stock.eval()(records()), strict=True):
        assert a["instances"].image_size == b["instances"].image_size
        assert_same_detections(a["instances"], b["instances"])


@torch.no_grad()
def test_no_detections():
    ours, _ = twins({"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 1})
    assert len(ours.eval()(records()[:1])[0]["instances"]) == 0


def test_bitmasks_train_like_polygons():
    ours, _ = twins({})
    record, losses = random_record(200, 300, 5), []
    for _ in range(2):
        torch.manual_seed(0)
        losses.append(ours([record])["loss_mask"].item())
        masks = random_record(200, 300, 5)["instances"].gt_masks
        record["instances"].gt_masks = BitMasks.from_polygon_masks(masks, 200, 300)
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def test_the_predictor_works_in_stock_heads():
    _, stock = twins({})
    heads = stock.roi_heads
    predictor = BoxPredictor(tiny_config(SETTINGS), heads.box_head.output_shape)
    predictor.load_state_dict(heads.box_predictor.state_dict())
    outputs = []
    for layers in (heads.box_predictor, predictor):
        heads.box_predictor = layers
        torch.manual_seed(0)
        with EventStorage():
            losses = stock.train()(records())
        with torch.no_grad():
            outputs.append((losses, stock.eval()(records()[:1])[0]["instances"]))
    torch.testing.assert_close(outputs[1][0], outputs[0][0])
    assert_same_detections(outputs[1][1], outputs[0][1])


def test_objects_without_masks_get_no_mask_loss():
    ours, _ = twins({})
    boxes = Boxes(torch.tensor([[5.0, 5, 50, 60]]))
    record = random_record(64, 96, 0)
    record["instances"] = Instances((64, 96), gt_boxes=boxes, gt_classes=torch.tensor([2]))
    losses = ours([record])
    assert losses["loss_mask"] == 0 and losses["loss_box_reg"] > 0
