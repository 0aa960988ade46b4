"""Files that the first release wrote. tests/fixtures/format_1/make.py says how they were made."""

import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, read_json, weights_of, write_json

from longtail import Detector
from longtail.checkpoint.provenance import read_provenance
from longtail.cli import main

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "format_1", tmp_path / "project")
    monkeypatch.chdir(folder)
    return folder


def assert_has_released_detections(rows, project):
    """`rows` are image, class, box and score. Near the cap, rounding may swap two detections."""
    saved = read_json(project / "finished" / "predictions_val.json")
    expected = [[d["image_id"], d["category_id"], *d["bbox"], d["score"]] for d in saved]
    tolerance = np.array([0.1, 0.1, 0.05, 0.05, 0.05, 0.05, 1e-3])
    matches = (np.abs(np.array(expected)[:, None] - np.array(rows)) < tolerance).all(-1).any(1)
    assert len(rows) == len(expected) == 40 and matches.sum() >= 38


def rows_of(path):
    return [[d["image_id"], d["category_id"], *d["bbox"], d["score"]] for d in read_json(path)]


def test_a_checkpoint_gives_the_same_detections(project):
    detector, rows = Detector.load("finished/model_final.pth", ["MODEL.DEVICE", "cpu"]), []
    for image in range(1, 5):
        found = detector(f"data/images/val_{image:05d}.jpg", threshold=0)
        columns = (found.pred_classes, found.pred_boxes.tensor, found.scores)
        for label, (x1, y1, x2, y2), score in zip(*(c.tolist() for c in columns), strict=True):
            rows.append([image, label + 1, x1, y1, x2 - x1, y2 - y1, score])
    assert_has_released_detections(rows, project)


@pytest.mark.parametrize("place", ["stopped", "archive/2027/moved"])
def test_a_stopped_run_resumes_on_its_pseudo_labels(place, project):
    run = project / place
    run.parent.mkdir(parents=True, exist_ok=True)
    (project / "stopped").rename(run)
    labels, log = (
        (run / "mosaic" / "pseudo_labels.json").read_bytes(),
        (run / "log.txt").read_text(),
    )
    main(["train", "tiny.yaml" if place == "stopped" else f"{place}/config.yaml", "--resume"])

    expected = weights_of(project / "finished")
    torch.testing.assert_close(weights_of(run), expected, atol=1e-4, rtol=1e-3)
    assert_has_released_detections(rows_of(run / "mosaic" / "predictions_val.json"), project)
    assert (run / "mosaic" / "pseudo_labels.json").read_bytes() == labels
    assert (run / "log.txt").read_text().startswith(log)
    assert "resuming after 2" in (run / "log.txt").read_text().removeprefix(log)
    assert "step 60" in read_provenance(run / "base")["data/val.json"].weights


def test_its_pseudo_labels_train_a_new_run(project):
    labels = ["STAGES.mosaic.INPUT.MOSAIC.BOXES", "stopped/mosaic/pseudo_labels.json"]
    main(["train", "tiny.yaml", "STAGES.base", "False", *labels, "OUTPUT_DIR", "new"])
    assert "pseudo_labels.json: 4 images, 32 objects" in (project / "new" / "log.txt").read_text()


def test_it_knows_its_annotations_by_their_counts(project, capsys):
    file = read_json(project / "data" / "train.json")
    write_json(project / "data" / "train.json", file | {"annotations": file["annotations"][3:]})
    with pytest.raises(SystemExit):
        main(["train", "tiny.yaml", "--resume"])
    assert "annotations in DATASETS.TRAIN have changed" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["results.json", "base/metrics.json"])
def test_a_users_file_in_its_folder_is_not_taken_for_its_own(name, project, capsys):
    (project / "stopped" / name).write_text("mine")
    with pytest.raises(SystemExit):
        main(["train", "tiny.yaml", "--resume"])
    assert name in capsys.readouterr().err and (project / "stopped" / name).read_text() == "mine"
