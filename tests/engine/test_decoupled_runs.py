"""Runs of own_data, on a tiny backbone."""

import csv
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import pairwise_iou
from helpers import (
    ROOT,
    TINY_DECOUPLED,
    assert_same_weights,
    read_json,
    run_decoupled,
    smoke_arguments,
    weights_of,
)

from longtail import Detector
from longtail.config import load_config
from longtail.data.synthetic import write_dataset
from longtail.engine.input_size import fit_sizes
from longtail.engine.muon import orthogonalized
from longtail.errors import UserError
from longtail.export import export, onnx
from longtail.export.check import assert_agrees, check_image, detect_with_source
from longtail.report import write_report

pytestmark = pytest.mark.usefixtures("no_report")

SHORT = {"SOLVER.MAX_ITER": 4, "SOLVER.CHECKPOINT_PERIOD": 2, "SOLVER.WARMUP_ITERS": 1}


def scores_of(folder):
    (scores,) = read_json(folder / "results.json").values()
    return scores


def test_it_learns_and_evaluates_the_same_from_its_checkpoint(decoupled_run, tmp_path):
    scores = scores_of(decoupled_run)
    assert scores["bbox"]["AP50"] > 60 and scores["segm"]["AP50"] > 50
    settings = {"MODEL.WEIGHTS": decoupled_run, "INPUT.MAX_SIZE_TEST": "auto"}
    run_decoupled(decoupled_run.parent / "data", tmp_path, settings, "--eval-only")
    assert scores_of(tmp_path) == scores


def test_its_report_counts_the_object_centric_images(decoupled_run, tmp_path):
    write_report([decoupled_run], tmp_path / "report.html")
    rows = list(csv.DictReader((tmp_path / "report.csv").read_text("utf-8-sig").splitlines()))
    assert {row["object-centric images"] for row in rows} == {"6"}


def test_resuming_is_exact_with_a_cold_cache_and_evaluations_between(shapes, tmp_path, monkeypatch):
    whole = run_decoupled(shapes, tmp_path / "whole", SHORT)
    cut = shutil.copytree(whole, tmp_path / "cut")
    for final in cut.rglob("model_final.pth"):
        final.unlink()
    with pytest.raises(UserError, match=r"no classifier yet.*--resume"):
        Detector.load(cut / "train/model_0000002.pth")(np.zeros((9, 9, 3), np.uint8))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run_decoupled(shapes, cut, SHORT | {"TEST.EVAL_PERIOD": 3}, "--resume")
    assert_same_weights(whole, cut)
    assert scores_of(whole) == scores_of(cut)


def test_everything_works_in_bf16(decoupled_run, shapes, tmp_path, monkeypatch):
    image = decoupled_run.parent / "data/images/val_00002.jpg"
    expected = Detector.load(decoupled_run)(image)
    monkeypatch.setattr("longtail.torch_private.has_bf16_instructions", lambda: True)
    detector = Detector.load(decoupled_run, ["SOLVER.AMP.ENABLED", True, "MODEL.DEVICE", "cpu"])
    found = detector.add_classes(shapes / "object_centric")(image)
    assert pairwise_iou(found.pred_boxes, expected.pred_boxes[:1]).max() > 0.9
    write_dataset(few := tmp_path / "data", train=4, val=1, per_class=1)
    run = run_decoupled(few, tmp_path / "run", {"SOLVER.MAX_ITER": 1, "SOLVER.AMP.ENABLED": True})
    assert "in bfloat16" in (run / "log.txt").read_text() and "bbox" in scores_of(run)


def test_two_processes_train_and_fit_one_model(shapes, tmp_path):
    arguments = smoke_arguments(
        shapes, tmp_path, TINY_DECOUPLED | SHORT, "--config-file", "own_data"
    )
    subprocess.run(
        [sys.executable, ROOT / "train_net.py", "--num-gpus", "2", *arguments], check=True
    )
    detector = Detector.load(tmp_path)
    counts = detector.model.classifier.object_counts.tolist()
    assert counts == [count + 3 for count in detector.classes.instance_counts]


def test_the_export_agrees_at_any_size(decoupled_run, tmp_path):
    picture = decoupled_run.parent / "data/images/val_00003.jpg"
    assert export(str(decoupled_run), tmp_path, None, str(picture)) > 10
    detector = Detector.load(decoupled_run)
    tall = check_image(detector.cfg, cv2.imread(str(picture))[:, :50])
    assert_agrees(onnx.detect(tmp_path, tall), detect_with_source(detector, tall))


def test_a_folder_becomes_a_class_only_when_asked_and_never_an_imagenet_id(decoupled_run, tmp_path):
    data = shutil.copytree(decoupled_run.parent / "data", tmp_path / "data")
    shutil.copytree(data / "object_centric/red disc", data / "object_centric/n02084071")
    (data / "object_centric/empty").mkdir()
    known = Detector.load(decoupled_run).class_names
    settings = SHORT | {"MODEL.WEIGHTS": decoupled_run, "SOLVER.BASE_LR": 1e-5}
    run = run_decoupled(data, tmp_path / "run", settings | {"DATASETS.ADD_CLASSES": True})
    assert "blue star" not in known and Detector.load(run).class_names == [*known, "blue star"]
    assert scores_of(run)["bbox"]["AP-blue star"] > 10
    assert weights_of(run)["whitening.basis"].equal(weights_of(decoupled_run)["whitening.basis"])


def test_boxes_alone_fine_tune_it_and_a_broken_image_is_skipped(decoupled_run, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    file = read_json(data / "train.json")
    for annotation in file["annotations"]:
        del annotation["segmentation"]
    (data / "train.json").write_text(json.dumps(file))
    for image in ("images/train_00003.jpg", "object_centric/red disc/0.jpg"):
        (data / image).write_bytes(b"not an image")
    settings = {"MODEL.WEIGHTS": decoupled_run, "TEST.METRICS": "fixed"}
    run = run_decoupled(data, tmp_path / "run", SHORT | settings)
    assert list(scores_of(run)) == ["bbox"] and "AP_fixed" in scores_of(run)["bbox"]


@pytest.mark.parametrize(
    ("images", "size", "objects", "on_gpu", "side"),
    [
        (400, (288, 384), 10, False, 574),  # enlarged by a half, and no more
        (1400, (3000, 4000), 900, False, 224),  # large objects need few pixels
        (400, (3000, 4000), 160, False, 560),  # the usual number of tokens suffices
        (400, (3000, 4000), 30, False, 798),
        (9000, (3000, 4000), 30, False, 448),  # too many images for that
        (9000, (3000, 4000), 30, True, 1036),
    ],
)
def test_the_size_follows_from_the_data(images, size, objects, on_gpu, side):
    store = SimpleNamespace(
        boxes=np.full((images, 4), objects),
        crowd=np.zeros(images, bool),
        object_images=np.arange(images),
    )
    cfg = load_config("own_data")
    fit_sizes(cfg, [SimpleNamespace(sizes=np.tile(size, (images, 1)), store=store)], on_gpu)
    assert cfg.INPUT.MAX_SIZE_TRAIN == cfg.INPUT.MAX_SIZE_TEST == side


@pytest.mark.parametrize("shape", [(24, 200), (96, 32)])
def test_muons_update_keeps_the_directions_and_evens_their_sizes(shape):
    matrix = torch.randn(shape) * torch.linspace(0.1, 1, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalized(matrix) @ right.T
    torch.testing.assert_close(core, torch.eye(min(shape)), atol=0.35, rtol=0)
