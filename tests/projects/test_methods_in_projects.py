"""SimCal and Forest R-CNN."""

import sys

import pytest
import torch
import yaml
from helpers import (
    CLASSES,
    ROOT,
    assert_reads_nothing_back,
    batch_of,
    enliven,
    import_project,
    run_smoke,
    tiny_config,
    weights_of,
)

from longtail.config import get_cfg, load_config, validate
from longtail.config.keys import ADDED_CHECKS, ADDED_KEYS
from longtail.modeling import Labels, LongTailRCNN, Proposals

pytestmark = pytest.mark.usefixtures("no_report")
PROJECTS = ROOT / "projects"
CALIBRATING = {"MODEL.ROI_HEADS.NAME": "SimCalROIHeads", "MODEL.SIMCAL.CALIBRATE": True}
FOREST = yaml.safe_load((PROJECTS / "forest_rcnn/forest_rcnn.yaml").read_text()) | {
    "MODEL.ROI_BOX_HEAD.CLS_LOSS.FOREST.TREES": [[0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]]
}


@pytest.fixture(scope="module", autouse=True)
def imported(smoke_run):
    """Their keys come after the shared run is made and go afterwards, so no other run has them."""
    get_cfg()  # adds the shipped components' keys
    before = [(added, dict(added)) for added in (ADDED_KEYS, ADDED_CHECKS)]
    import_project("simcal/simcal.py")
    import_project("forest_rcnn/forest_rcnn.py")
    yield
    for added, content in before:
        added.clear()
        added.update(content)


def run_project(shapes, folder, bases, settings):
    (folder / "method.yaml").write_text(yaml.safe_dump({"_BASE_": list(map(str, bases))}))
    return run_smoke(shapes, folder / "run", settings, "--config-file", str(folder / "method.yaml"))


def test_simcal_calibrates_a_copy_of_the_head_and_nothing_else(shapes, tmp_path):
    short = {"STAGES.mosaic": False, "STAGES.scenes": False}
    short["STAGES.calibration.SOLVER"] = {"MAX_ITER": 2, "IMS_PER_BATCH": 2, "BASE_LR": 0.001}
    run = run_project(shapes, tmp_path, ["smoke", PROJECTS / "simcal/simcal.yaml"], short)
    base, final = weights_of(run / "base"), weights_of(run)
    assert all(final[key].equal(base[key]) for key in base)
    for layer in ("box_head.fc1.weight", "box_predictor.cls_score.weight"):
        change = final[f"roi_heads.calibrated.{layer}"] - base[f"roi_heads.{layer}"]
        assert 0 < change.norm() < 0.5 * base[f"roi_heads.{layer}"].norm()
    for name in ("lvis_v0.5", "realtail"):
        validate(load_config(str(PROJECTS / f"simcal/{name}.yaml")))


def test_simcal_samples_one_class_an_image_and_as_much_background():
    heads, batch = LongTailRCNN(tiny_config(CALIBRATING), CLASSES).roi_heads, batch_of((96, 96, 4))
    batch.classes[0] = torch.tensor([0, 0, 5, 5])  # in 1,900 images, and in 2
    boxes = torch.tensor([[[200.0, 200, 210, 210]]]).expand(1, 12, 4)
    targets, _ = heads.sample(Proposals(boxes, boxes[..., 0], boxes[..., 0] > 0), batch)
    assert targets.labels[targets.valid].tolist() == [5, 5, 6, 6]


def test_simcal_scores_only_the_tail_with_the_new_head():
    model = enliven(LongTailRCNN(tiny_config(CALIBRATING), CLASSES)).eval()
    batch, heads, rpn = batch_of((64, 64, 0)), model.roi_heads, model.proposal_generator
    maps, pyramid = model.features(batch.images, batch.sizes)
    arguments = pyramid, rpn.propose(maps, rpn.anchors(maps), batch), batch.sizes
    dual = heads.score(*arguments).scores
    heads.calibrated = None
    differs = (dual != heads.score(*arguments).scores).any(1)[0]
    assert differs.tolist() == [count <= 300 for count in CLASSES.instance_counts]


def test_the_forest_weights_each_class_by_its_parents():
    loss = LongTailRCNN(tiny_config(FOREST), CLASSES).roi_heads.box_predictor.classification
    logits = torch.randn(1, 7 + 3 + 4)
    fine, first, second = (part[0].softmax(0) for part in logits.split([7, 3, 4], 1))
    weighted = fine * (first[[0, 0, 0, 1, 1, 1, 2]] + second[[0, 1, 2, 0, 1, 2, 3]])
    torch.testing.assert_close(loss.scores(logits)[0], (weighted / weighted.sum())[:-1])
    labels = Labels(torch.tensor([5]), torch.tensor([True]), torch.tensor([True]))
    torch.testing.assert_close(loss(logits, labels), -(fine[5] * first[1] * second[2]).log())


@pytest.mark.parametrize(("label", "kept"), [(0, [1, 0, 0]), (2, [1, 0, 1]), (5, [1, 1, 1])])
def test_resampling_keeps_more_proposals_of_rarer_classes(label, kept):
    rpn, batch = (
        LongTailRCNN(tiny_config(FOREST), CLASSES).proposal_generator,
        batch_of((64, 64, 1)),
    )
    boxes = torch.tensor([[[[0.0, 0, 100, height] for height in (100, 85, 75)]]])
    batch.boxes[0, 0], batch.classes[0, 0] = boxes[0, 0, 0], label
    valid = torch.ones(1, 1, 3, dtype=torch.bool)
    assert rpn.suppress(boxes, valid, batch).flatten().tolist() == kept
    assert rpn.eval().suppress(boxes, valid, batch).sum() == 1


def test_both_stay_on_the_fast_path():
    assert_reads_nothing_back(tiny_config(FOREST))
    frozen = {"MODEL.TRAINABLE": ["calibrated."], "MODEL.LOSSES": ["cls"]}
    assert_reads_nothing_back(tiny_config(CALIBRATING | frozen))


def test_the_forest_trains_on_the_trees_of_another_model(smoke_run, shapes, tmp_path, monkeypatch):
    trees = tmp_path / "trees.yaml"
    monkeypatch.setattr(
        sys, "argv", ["", str(smoke_run), "--output", str(trees), "--parents", "3", "4"]
    )
    import_project("forest_rcnn/make_trees.py").main()
    ((_, geometric),) = yaml.safe_load(trees.read_text()).values()
    # The generated classes are four shapes, over and over, in three colours.
    assert geometric == geometric[:4] * 3 and len(set(geometric)) == 4
    bases = ["smoke", PROJECTS / "forest_rcnn/forest_rcnn.yaml", trees]
    run = run_project(shapes, tmp_path, bases, {"STAGES": {}})
    assert len(weights_of(run)["roi_heads.box_predictor.cls_score.parents.1.2.bias"]) == 5
