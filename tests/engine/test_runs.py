"""Whole runs through the command line: what they leave, and how they fail."""

import json
import shutil

import pytest
import torch
from helpers import (
    STAGES,
    assert_same_weights,
    read_json,
    records,
    run_smoke,
    smoke_arguments,
    weights_of,
    write_json,
)

from longtail.cli import main
from longtail.config import load_config
from longtail.evaluation.scoring import HEADLINE
from longtail.modeling import LongTailRCNN

pytestmark = pytest.mark.usefixtures("no_report")


def test_what_a_run_leaves(smoke_run, shapes, capsys):
    results = read_json(smoke_run / "results.json")[str(shapes / "val.json")]
    assert all(set(HEADLINE) <= set(results[kind]) for kind in ("bbox", "segm"))
    assert "left: stage" in (smoke_run / "log.txt").read_text()
    assert list(load_config(str(smoke_run / "config.yaml")).STAGES) == list(STAGES)
    for stage in STAGES:
        assert sorted(p.name for p in (smoke_run / stage).glob("*.pth")) == [
            "model_0000004.pth",
            "model_final.pth",
        ]
        assert any((smoke_run / stage).glob("events.out.tfevents*"))
        assert ("loss_mask" in records(smoke_run / stage)[0]) == (stage != "mosaic")
    checkpoint = torch.load(smoke_run / "model_final.pth", weights_only=True)
    assert (
        checkpoint["longtail_format"] == 1
        and checkpoint["classes"]["categories"][0]["name"] == "red disc"
    )
    main(
        [
            "score",
            str(shapes / "val.json"),
            str(smoke_run / "scenes" / "predictions_val.json"),
            "--json",
            "--train",
            str(shapes / "train.json"),
        ]
    )
    assert json.loads(capsys.readouterr().out) == results


@pytest.mark.parametrize("by_resume", [False, True])
def test_eval_only_repeats_the_numbers_and_leaves_the_records(by_resume, copied, shapes):
    before = {path: path.read_bytes() for path in copied.rglob("*") if path.is_file()}
    settings = {"TEST.IMS_PER_BATCH": 16} | (
        {} if by_resume else {"MODEL.WEIGHTS": copied / "model_final.pth"}
    )
    run_smoke(shapes, copied, settings, "--eval-only", *["--resume"] * by_resume)
    assert read_json(copied / "eval" / "predictions_val.json") == read_json(
        copied / "scenes" / "predictions_val.json"
    )
    assert read_json(copied / "eval" / "results.json") == read_json(copied / "results.json")
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"MODEL.WEIGHTS": ""}, "needs a trained detector"),
        ({"MODEL.WEIGHTS": "gone.pth"}, "gone.pth does not exist"),
        ({"MODEL.ROI_BOX_HEAD.FC_DIM": 8}, "FC_DIM 32"),
        ({"MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME": "ECM"}, "CLS_LOSS.NAME CrossEntropy"),
        ({"MODEL.ANCHOR_GENERATOR.SIZES": "[[9]]"}, "ANCHOR_GENERATOR.SIZES"),
    ],
)
def test_eval_only_refuses_missing_or_mismatched_weights(
    settings, message, smoke_run, tmp_path, fails
):
    assert message in fails(
        tmp_path, {"MODEL.WEIGHTS": smoke_run / "model_final.pth"} | settings, "--eval-only"
    )
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"DATASETS.TRAIN": "()"}, "DATASETS.TRAIN is empty"),
        ({"DATASETS.TRAIN": "lvis_v1_trian"}, "Did you mean lvis_v1_train"),
        ({"DATASETS.TEST": "gone.json"}, "gone.json"),
        ({"DATASETS.IMAGE_ROOT": "nowhere"}, "nowhere: train_00001.jpg"),
        (
            {"DATASETS.OBJECT_CENTRIC": "", "STAGES.mosaic.INPUT.MOSAIC.OPTIONAL": False},
            "DATASETS.OBJECT_CENTRIC",
        ),
        ({"MODEL.DEVICE": "cuda:99"}, "MODEL.DEVICE"),
        ({"MODEL.ROI_HEADS.NUM_CLASSES": 80}, "there are 12 classes"),
        ({"STAGES.scenes.MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME": "seesaw"}, "Did you mean Seesaw"),
        ({"STAGES.scenes.MODEL.TRAINABLE": "clas_score"}, "MODEL.TRAINABLE"),
        (
            {"INPUT.MOSAIC.BOXES": "lore", "PSEUDO_LABELS.LORE.CLASSIFIER.NAME": "x"},
            "CLASSIFIER.NAME",
        ),
        ({"STAGES.scenes.SOLVER.ACCUMULATE": 3}, "SOLVER.ACCUMULATE"),
    ],
)
def test_bad_input_is_named_before_any_training(settings, message, tmp_path, fails):
    assert message in fails(tmp_path, settings) and not (tmp_path / "base").exists()


def test_running_out_of_memory_names_the_key(tmp_path, monkeypatch, fails):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(LongTailRCNN, "losses", run_out)
    assert "SOLVER.ACCUMULATE" in fails(tmp_path)


def test_broken_pictures(shapes, tmp_path, fails):
    images = shutil.copytree(shapes / "images", tmp_path / "images")
    settings = {
        "DATASETS.IMAGE_ROOT": images,
        "STAGES": "{}",
        "SOLVER.IMS_PER_BATCH": 16,
        "DATALOADER.SAMPLER_TRAIN": "TrainingSampler",
    }
    used = sorted({a["image_id"] for a in read_json(shapes / "train.json")["annotations"]})
    for number, name in enumerate(
        [f"train_{used[0]:05d}.jpg", f"train_{used[1]:05d}.jpg", "val_00002.jpg"]
    ):
        (images / name).write_bytes((images / name).read_bytes()[:900])
        run = tmp_path / str(number)
        if number == 0:
            assert (run_smoke(shapes, run, settings) / "log.txt").read_text().count(name) == 1
        else:
            assert ("MAX_BROKEN_SHARE" if number == 1 else name) in fails(run, settings)


def test_box_only_data_trains_with_the_masks_that_others_have(shapes, tmp_path, fails):
    file = read_json(shapes / "train.json")
    file["annotations"] = [a | {"segmentation": None} for a in file["annotations"]]
    boxes = write_json(tmp_path / "boxes.json", file)
    run = run_smoke(
        shapes, tmp_path / "both", {"DATASETS.TRAIN": f"[{boxes}, {shapes / 'train.json'}]"}
    )
    assert "segm" in read_json(run / "results.json")[str(shapes / "val.json")]
    run = run_smoke(shapes, tmp_path / "boxes", {"DATASETS.TRAIN": boxes})
    assert list(read_json(run / "results.json")[str(shapes / "val.json")]) == ["bbox"]
    assert_same_weights(run, run_smoke(shapes, run, {"DATASETS.TRAIN": boxes}, "--resume"))
    run_smoke(shapes, run, {"DATASETS.TRAIN": boxes}, "--resume", "--eval-only")
    assert read_json(run / "eval" / "results.json") == read_json(run / "results.json")


def test_a_stages_own_dataset_does_not_change_the_class_statistics(shapes, smoke_run, tmp_path):
    run_smoke(shapes, tmp_path, {"STAGES.scenes.DATASETS.TRAIN": shapes / "val.json"})
    assert (
        read_json(tmp_path / "run.json")["classes"] == read_json(smoke_run / "run.json")["classes"]
    )


def test_a_higher_cap_is_scored_and_printed(shapes, smoke_run, tmp_path):
    settings = {"TEST.DETECTIONS_PER_IMAGE": 500, "MODEL.WEIGHTS": smoke_run / "model_final.pth"}
    log = (run_smoke(shapes, tmp_path, settings, "--eval-only") / "log.txt").read_text()
    assert "COCO protocol (exhaustive labels, 500 detections" in log


def test_a_class_missing_from_the_test_file_shifts_no_label(shapes, smoke_run, tmp_path):
    file = read_json(shapes / "val.json")
    del file["categories"][0]
    file["annotations"] = [a for a in file["annotations"] if a["category_id"] != 1]
    settings = {"DATASETS.TEST": write_json(tmp_path / "val.json", file)}
    run_smoke(
        shapes, tmp_path, settings | {"MODEL.WEIGHTS": smoke_run / "model_final.pth"}, "--eval-only"
    )
    expected = read_json(smoke_run / "scenes" / "predictions_val.json")
    assert read_json(tmp_path / "predictions_val.json") == [
        r for r in expected if r["category_id"] != 1
    ]


def test_evaluating_during_a_stage_changes_no_weight(shapes, smoke_run, tmp_path):
    assert_same_weights(run_smoke(shapes, tmp_path, {"TEST.EVAL_PERIOD": 3}), smoke_run)
    assert [r["iteration"] for r in records(tmp_path / "base") if "bbox/AP" in r] == [2, 5]


def test_a_recipe_can_come_without_its_flag_and_flags_after_keys(shapes, tmp_path):
    main(["train", *smoke_arguments(shapes, tmp_path)[1:], "--resume", "STAGES", "{}"])
    assert (tmp_path / "train" / "model_final.pth").exists()


def test_the_lvis_recipe_takes_its_classes_from_the_data(lvis100, tmp_path):
    file = lvis100 / "lvis_val_with_images.json"
    main(
        [
            "train",
            "lvis_v1/r50_cab",
            *map(
                str,
                [
                    "DATASETS.TRAIN",
                    file,
                    "DATASETS.TEST",
                    "()",
                    "DATASETS.IMAGE_ROOT",
                    lvis100,
                    "OUTPUT_DIR",
                    tmp_path,
                    "MODEL.WEIGHTS",
                    "",
                    "MODEL.PIXEL_STD",
                    [999] * 3,
                    "INPUT.MIN_SIZE_TRAIN",
                    64,
                    "SOLVER.IMS_PER_BATCH",
                    1,
                    "SOLVER.MAX_ITER",
                    1,
                    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE",
                    8,
                    "DATALOADER.NUM_WORKERS",
                    0,
                ],
            ),
        ]
    )
    assert len(weights_of(tmp_path)["roi_heads.box_predictor.cls_score.bias"]) == 1231
