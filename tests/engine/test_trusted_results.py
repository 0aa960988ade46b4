"""A run's figures say what made them, and a run replaces nothing of the user's."""

import shutil

import pytest
import torch
from helpers import (
    assert_same_weights,
    read_json,
    run_smoke,
    smoke_arguments,
    weights_of,
    write_json,
)

from longtail.checkpoint.provenance import read_provenance
from longtail.cli import main
from longtail.config import load_config
from longtail.config.caps import fit_caps
from longtail.engine.evaluator import Evaluator

pytestmark = pytest.mark.usefixtures("no_report")

SHORT = {"STAGES": "{}", "SOLVER.MAX_ITER": 2}


@pytest.fixture(scope="module")
def short_run(shapes, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longtail.training.write_report", lambda *_: None)
        return run_smoke(shapes, tmp_path_factory.mktemp("short") / "run", SHORT)


@pytest.fixture
def run(short_run, tmp_path):
    return shutil.copytree(short_run, tmp_path / "run")


def provenance(folder):
    (record,) = read_provenance(folder).values()
    return record


def box_scores(folder):
    (scores,) = read_json(folder / "results.json").values()
    return scores["bbox"]


@pytest.mark.parametrize("name", ["config.yaml", "log.txt", "train/predictions_val.json"])
def test_a_users_file_stops_the_run_before_it_trains(name, tmp_path, fails):
    (tmp_path / "train").mkdir()
    (tmp_path / name).write_text("# my notes")
    assert name in fails(tmp_path, SHORT) and not any(tmp_path.rglob("*.pth"))
    assert (tmp_path / name).read_text() == "# my notes"


def test_a_runs_edited_config_resumes_it_and_is_left_as_it_is(run):
    text = "# longer\n" + (run / "config.yaml").read_text().replace("MAX_ITER: 2", "MAX_ITER: 3")
    (run / "config.yaml").write_text(text)
    main(["train", str(run / "config.yaml"), "--resume"])
    assert torch.load(run / "model_final.pth")["step"] == 3
    assert (run / "config.yaml").read_text() == text


def test_a_moved_run_continues_where_it_is_now(run, short_run):
    before = (short_run / "log.txt").read_text()
    main(["train", str(run / "config.yaml"), "--resume", "SOLVER.MAX_ITER", "3"])
    assert "resuming after 2" in (run / "log.txt").read_text()
    assert (short_run / "log.txt").read_text() == before


def test_results_are_reused_only_if_nothing_that_made_them_has_changed(
    shapes, tmp_path, monkeypatch
):
    data, calls, evaluate = shutil.copytree(shapes, tmp_path / "data"), [], Evaluator.__call__
    monkeypatch.setattr(Evaluator, "__call__", lambda *a: calls.append(a[3].name) or evaluate(*a))
    settings = {"SOLVER.MAX_ITER": 1, "STAGES.mosaic": False}

    def evaluated(changes=None):
        calls.clear()
        settings.update(changes or {})
        run_smoke(data, tmp_path / "run", settings, "--resume")
        return calls

    assert evaluated() == ["base", "scenes"] and evaluated({"TEST.IMS_PER_BATCH": 2}) == []
    assert evaluated({"INPUT.MIN_SIZE_TEST": 32}) == ["base", "scenes"]
    assert provenance(tmp_path / "run").settings["INPUT.MIN_SIZE_TEST"] == 32

    file = read_json(data / "val.json")
    file["annotations"][0]["category_id"] = file["annotations"][0]["category_id"] % 12 + 1
    write_json(data / "val.json", file)
    assert evaluated() == ["base", "scenes"]

    checkpoint = torch.load(path := tmp_path / "run" / "scenes" / "model_final.pth")
    checkpoint["model"]["roi_heads.box_predictor.cls_score.bias"] += 1
    torch.save(checkpoint, path)
    assert evaluated() == ["scenes"]

    shutil.copy(data / "images" / "val_00001.jpg", data / "images" / "val_00002.jpg")
    (tmp_path / "run" / "base" / "model_final.pth").unlink()
    assert evaluated() == ["scenes"] and not (tmp_path / "run" / "base" / "results.json").exists()


def test_resuming_goes_by_the_annotations_content(run, shapes, tmp_path, fails):
    file = read_json(shapes / "train.json")
    file["categories"] = [c | {"id": -c["id"], "supercategory": "x"} for c in file["categories"]]
    file["annotations"] = [a | {"category_id": -a["category_id"]} for a in file["annotations"]]
    settings = SHORT | {"SOLVER.MAX_ITER": 3}
    whole = run_smoke(shapes, tmp_path / "whole", settings)
    settings["DATASETS.TRAIN"] = write_json(tmp_path / "other.json", file)
    assert_same_weights(run_smoke(shapes, run, settings, "--resume"), whole)

    file["annotations"][0]["bbox"][0] += 1
    write_json(tmp_path / "other.json", file)
    assert "other.json) have changed" in fails(run, settings, "--resume")


def test_a_second_evaluation_keeps_the_first_and_both_name_their_weights(run, shapes):
    settings = SHORT | {"MODEL.WEIGHTS": run}
    for changes in ({}, {}, {"INPUT.MIN_SIZE_TEST": 32}):
        run_smoke(shapes, run, settings | changes, "--eval-only")
    first, second = provenance(run / "eval" / "earlier_1"), provenance(run / "eval")
    assert [r.settings["INPUT.MIN_SIZE_TEST"] for r in (first, second)] == [64, 32]
    assert str(run / "model_final.pth") in first.weights and not any(run.glob("eval/earlier_2"))
    assert first.weights_digest == second.weights_digest == provenance(run).weights_digest
    assert box_scores(run / "eval" / "earlier_1") == box_scores(run)


def test_lengthening_a_finished_cosine_run_keeps_its_model_and_says_so(shapes, tmp_path):
    settings = SHORT | {"SOLVER": "{LR_SCHEDULER_NAME: WarmupCosineLR, KEEP_CHECKPOINTS: 1}"}
    finished = weights_of(run_smoke(shapes, tmp_path, settings))
    run_smoke(shapes, tmp_path, settings | {"SOLVER.MAX_ITER": 6}, "--resume")
    kept = tmp_path / "train" / "finished_0000002"
    torch.testing.assert_close(weights_of(kept), finished, atol=0, rtol=0)
    assert "step 2" in provenance(kept).weights
    assert "restarts from a learning rate of 0.00075" in (tmp_path / "log.txt").read_text()


def test_overlap_and_untrained_classes_are_stated_beside_the_scores(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    shutil.copy(data / "images" / "train_00003.jpg", data / "images" / "val_00001.jpg")
    file = read_json(data / "train.json")
    file["annotations"] = [a for a in file["annotations"] if a["category_id"] < 4]
    write_json(data / "train.json", file)
    run = run_smoke(data, tmp_path / "run", SHORT)
    run_smoke(data, run, SHORT | {"DATASETS.TRAIN": "()"}, "--resume", "--eval-only")
    for folder in (run, run / "eval"):
        scores, (overlap, untrained) = box_scores(folder), provenance(folder).notes
        assert scores["train_overlap"] == 100 / 8 and "val_00001.jpg" in overlap
        assert scores["untrained_classes"] == 100 * 9 / 12 and "red star" in untrained
        assert scores["APr"] is None and scores["APc"] is not None
        assert f"\nWarning: {overlap}\nWarning: {untrained}" in (folder / "log.txt").read_text()


def test_clean_data_has_no_notes_and_the_protocol_gives_the_cap_in_force(short_run):
    assert provenance(short_run).notes == [] and "train_overlap" not in box_scores(short_run)
    assert provenance(short_run).protocol.endswith(", 10 detections an image)")


def caps(cfg):
    rpn = cfg.MODEL.RPN
    return cfg.TEST.DETECTIONS_PER_IMAGE, rpn.POST_NMS_TOPK_TEST, rpn.PRE_NMS_TOPK_TEST


@pytest.mark.parametrize(
    ("text", "objects", "federated", "expected"),
    [
        ("_BASE_: own_data_rcnn", 50, False, (100, 1000, 1000)),
        ("_BASE_: own_data_rcnn", 240, False, (480, 1000, 1920)),
        ("_BASE_: [own_data_rcnn, parts/r18_small]", 240, False, (480, 960, 1920)),
        ("_BASE_: own_data_rcnn\nTEST: {DETECTIONS_PER_IMAGE: 100}", 240, False, (100, 1000, 1920)),
        ("_BASE_: lvis_v1/r50_cab", 774, True, (300, 1000, 1000)),
        ("_BASE_: coco/faster_r50", 93, False, (100, 1000, 1000)),
    ],
)
def test_caps_follow_the_data_unless_chosen(text, objects, federated, expected, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    fit_caps(cfg := load_config(str(tmp_path / "c.yaml")), objects, federated)
    assert caps(cfg) == expected


def test_a_crowded_test_set_raises_the_caps_or_is_warned_of(short_run, shapes, tmp_path):
    file = read_json(shapes / "val.json")
    file["annotations"] += [
        {"image_id": 1, "category_id": 1, "bbox": [n % 12 * 10, n // 12 * 8, 6, 6]}
        for n in range(120)
    ]
    most = sum(a["image_id"] == 1 for a in file["annotations"])
    settings = {
        "DATASETS.TEST": write_json(tmp_path / "val.json", file),
        "MODEL.WEIGHTS": short_run,
    }
    run_smoke(shapes, tmp_path, settings, "--eval-only")
    assert "TEST.DETECTIONS_PER_IMAGE is 10" in provenance(tmp_path).notes[0]
    settings["TEST.FIT_CAPS"] = "[DETECTIONS_PER_IMAGE, POST_NMS_TOPK_TEST, PRE_NMS_TOPK_TEST]"
    run_smoke(shapes, tmp_path, settings, "--eval-only")
    assert f" {2 * most} detections an image)" in provenance(tmp_path).protocol
    assert provenance(tmp_path).notes == []
    assert sum(d["image_id"] == 1 for d in read_json(tmp_path / "predictions_val.json")) > 100


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_test_set_with_no_annotations_names_the_file_to_submit(short_run, shapes, tmp_path):
    file = read_json(shapes / "val.json")
    del file["annotations"]
    settings = {
        "DATASETS.TEST": write_json(tmp_path / "dev.json", file),
        "MODEL.WEIGHTS": short_run,
    }
    log = (run_smoke(shapes, tmp_path, settings, "--eval-only") / "log.txt").read_text()
    assert f"submit are in {tmp_path / 'predictions_dev.json'}" in log
    assert "protocol" not in log and "n/a" not in log
    assert read_json(tmp_path / "predictions_dev.json") == read_json(
        short_run / "train" / "predictions_val.json"
    )


def test_smoke_needs_no_object_centric_images(shapes, tmp_path):
    settings = {"DATASETS.OBJECT_CENTRIC": "", "SOLVER.MAX_ITER": 1, "DATASETS.TEST": "()"}
    main(["train", *smoke_arguments(shapes, tmp_path, settings)])
    assert torch.load(tmp_path / "model_final.pth")["stage"] == "scenes"


@pytest.mark.parametrize("sample_size", [2000, 6])
def test_damaged_object_centric_images_stop_the_run_before_it_trains(
    sample_size, shapes, tmp_path, fails, monkeypatch
):
    monkeypatch.setattr("longtail.engine.data_checks.SAMPLE_SIZE", sample_size)
    images = shutil.copytree(shapes / "object_centric", tmp_path / "images")
    for path in images.glob("red disc/*"):
        path.write_bytes(b"<html>")
    message = fails(tmp_path / "run", {"DATASETS.OBJECT_CENTRIC": images})
    assert "3 of the 36 object-centric" in message and not (tmp_path / "run" / "base").exists()
