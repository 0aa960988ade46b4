"""The refiner, alone and in the two models that have one."""

import pytest
import torch
from helpers import (
    CLASSES,
    assert_reads_nothing_back,
    batch_of,
    decoupled_config,
    enliven,
    tiny_config,
)

from longtail import ops
from longtail.acceleration.graphs import StaticBatches
from longtail.config import validate
from longtail.errors import UserError
from longtail.modeling import build_model
from longtail.modeling.refiner import select

REFINE = {"MODEL.REFINER.ENABLED": True, "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0}
BOX = "MODEL.ROI_BOX_HEAD"


def test_selection_lowers_overlaps_drops_duplicates_and_keeps_classes_apart():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 9], [0, 0, 10, 5], [20, 20, 20, 30]]])
    scores = torch.tensor([[[0.9, 0], [0.8, 0.7], [0.6, 0], [1, 1]]])
    found = select(boxes, scores, 0.01, 10)
    assert found.proposal[found.valid].tolist() == [0, 1, 2]
    assert found.classes[found.valid].tolist() == [0, 1, 0]
    decayed = 0.6 * torch.tensor(-((5 / 9) ** 2) / 0.3).exp()
    torch.testing.assert_close(found.scores[found.valid], torch.tensor([0.9, 0.7, decayed]))
    above = select(boxes, scores, 0.01, 1, floors=torch.tensor([[0.1, 0.8]]))
    assert above.proposal[above.valid].tolist() == [0, 2]


@pytest.mark.parametrize(
    "settings",
    [
        {f"{BOX}.CLS_LOSS.NAME": "Seesaw", f"{BOX}.SHARING.ALPHA": 0.5},
        {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads", f"{BOX}.SHARING.MERGE": "rc"},
        {"MODEL.BACKBONE.NAME": "build_vit_pyramid_backbone", "MODEL.TIMM.NAME": "test_vit"},
        {"MODEL.REFINER.PASSES_TEST": 1, f"{BOX}.CLS_LOSS.NAME": "ECM"},
        {"TEST.ORACLE_CLASSES": True},
    ],
    ids=lambda settings: str(next(iter(settings.values()))),
)
def test_it_combines_with_the_rcnns_other_parts(settings):
    few = {"MODEL.TRAINABLE": "refiner", "MODEL.REFINER": {"OBJECTS": 4, "PROPOSALS": 1}}
    model = enliven(build_model(tiny_config(REFINE | few | settings), CLASSES))
    batch = batch_of((64, 96, 9), (64, 64, 0))
    optimizer, errors = torch.optim.Adam(model.refiner.parameters(), 0.01), []
    for _ in range(6):
        torch.manual_seed(0)
        optimizer.zero_grad()
        errors.append(model.losses(batch)["loss_refine_box"])
        errors[-1].backward()
        optimizer.step()
    assert errors[-1] < errors[0]
    found = model.eval().detect(batch)
    assert found.masks.shape[:2] == found.scores.shape and found.scores.isfinite().all()
    assert found.valid.any() or "TEST.ORACLE_CLASSES" in settings


def test_made_up_boxes_do_not_teach_it_and_a_stage_with_no_box_loss_leaves_it_alone():
    batch = batch_of((64, 64, 3), (64, 64, 3))._replace(is_pseudo=torch.tensor([True, True]))
    assert build_model(tiny_config(REFINE), CLASSES).losses(batch)["loss_refine_box"] == 0
    model = build_model(tiny_config(REFINE | {"MODEL.LOSSES": ["cls"]}), CLASSES)
    assert list(model.losses(batch)) == ["loss_cls"]
    assert not any(p.requires_grad for p in model.refiner.parameters())


def test_the_decoupled_detector_reads_nothing_back():
    assert_reads_nothing_back(decoupled_config())


@pytest.mark.parametrize("counts", [(0, 0), (1, 300)])
def test_it_trains_on_a_graphs_padded_batch_whatever_the_padding_holds(counts):
    cfg = decoupled_config({"MODEL.TIMM.NAME": "vit_tiny_patch16_224"})
    model, static = build_model(cfg, CLASSES), StaticBatches(torch.device("cpu"))
    batch, losses = batch_of((50, 90, counts[0]), (64, 70, counts[1])), []
    model.calibrate([batch_of((64, 64, 3))])
    for seed in (1, 2):
        static(batch_of((64, 128, 400), (64, 128, 400), seed=seed))
        torch.manual_seed(0)
        losses.append(torch.stack(list(model.losses(static(batch)).values())))
    losses[0].sum().backward()
    assert losses[0].equal(losses[1])
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("form", ["kernels", "bf16"])
def test_its_losses_are_the_same_in_the_faster_forms(form):
    if form == "kernels":
        pytest.importorskip("triton")
    model, batch = build_model(decoupled_config(), CLASSES), batch_of((48, 60, 3), (40, 40, 1))
    model.calibrate([batch])
    model.candidates[True] = 64  # the interpreter is slow
    losses = []
    for is_on in (False, True):
        torch.manual_seed(0)
        with (
            ops.use_kernels(is_on and form == "kernels" and not torch.cuda.is_available()),
            torch.autocast("cpu", enabled=is_on and form == "bf16"),
        ):
            losses.append(torch.stack(list(model.losses(batch).values())))
    losses[1].sum().backward()
    torch.testing.assert_close(*losses, atol=0, rtol=0.25 if form == "bf16" else 1e-5)


def test_an_rcnns_keys_are_refused_with_the_recipe_that_reads_them():
    with pytest.raises(UserError, match=r"ignore MODEL.ROI_BOX_HEAD.SHARING.ALPHA.*own_data_rcnn"):
        validate(decoupled_config({f"{BOX}.SHARING.ALPHA": 0.5}))
