"""Stopping a run, by choice or by accident, and going on."""

import errno
import shutil

import pytest
import torch
from helpers import (
    STAGES,
    assert_same_weights,
    read_json,
    records,
    run_smoke,
    weights_of,
)

from longtail.config import load_config
from longtail.engine.step import TrainingStep
from longtail.evaluation.scoring import Scorer

pytestmark = pytest.mark.usefixtures("no_report")


class Killed(BaseException):
    pass


def run_until(steps, monkeypatch, *arguments):
    take, taken = TrainingStep.__call__, iter(range(steps))

    def step(*args):
        if next(taken, None) is None:
            raise Killed
        return take(*args)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(TrainingStep, "__call__", step)
        run_smoke(*arguments)


@pytest.mark.parametrize("steps", [1, 3, 6, 9, 17])
def test_resuming_in_any_stage_gives_the_unbroken_runs_weights(
    steps, shapes, smoke_run, tmp_path, monkeypatch
):
    run_until(steps, monkeypatch, shapes, tmp_path)
    run_smoke(shapes, tmp_path, {"DATALOADER.NUM_WORKERS": steps % 3}, "--resume")
    assert_same_weights(tmp_path, smoke_run)
    assert read_json(tmp_path / "results.json") == read_json(smoke_run / "results.json")
    for stage in STAGES:
        iterations = [r["iteration"] for r in records(tmp_path / stage) if "total_loss" in r]
        assert iterations == sorted(set(iterations))


@pytest.mark.parametrize(
    "settings",
    [
        {
            "MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME": "EQLv2",
            "SOLVER.OPTIMIZER": "AdamW",
            "MODEL.RESNETS.NORM": "BN",
        },
        {
            "STAGES.mosaic.INPUT.MOSAIC": "{SHARE: 0.5, BOXES: detector}",
            "STAGES.mosaic.MODEL": "{SELF_TRAINING.ENABLED: on, RESET: cls_score}",
            "PSEUDO_LABELS.THRESHOLD": 0,
        },
    ],
    ids=["stateful", "self-training"],
)
def test_resuming_restores_all_state(settings, shapes, tmp_path, monkeypatch):
    run_until(9, monkeypatch, shapes, tmp_path / "broken", settings | {"SEED": -1})
    run_smoke(shapes, tmp_path / "broken", settings | {"SEED": -1}, "--resume")
    seed = load_config(str(tmp_path / "broken" / "config.yaml")).SEED
    assert_same_weights(
        run_smoke(shapes, tmp_path / "whole", settings | {"SEED": seed}), tmp_path / "broken"
    )


def test_a_run_of_automatic_length_resumes_and_is_evaluated(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("longtail.engine.run.auto_length", lambda images, batch: images // batch)
    (tmp_path / "own.yaml").write_text("_BASE_: [smoke, parts/best]\nSTAGES: {}\n")
    settings = {"SOLVER": "{MAX_ITER: auto, IMS_PER_BATCH: 8, LR_SCHEDULER_NAME: WarmupCosineLR}"}
    flags = "--config-file", str(tmp_path / "own.yaml")
    whole = run_smoke(shapes, tmp_path / "whole", settings, *flags)
    assert torch.load(whole / "model_final.pth")["step"] == 5
    broken = shutil.copytree(whole, tmp_path / "broken")
    (broken / "train" / "model_final.pth").unlink()
    (broken / "model_final.pth").unlink()
    assert_same_weights(run_smoke(shapes, broken, settings, *flags, "--resume"), whole)
    run_smoke(shapes, broken, settings, *flags, "--resume", "--eval-only")
    assert read_json(broken / "eval" / "results.json") == read_json(whole / "results.json")


def test_a_used_folder_is_refused_and_left_alone(copied, smoke_run, fails):
    assert "--resume" in fails(copied)
    assert (copied / "log.txt").read_text() == (smoke_run / "log.txt").read_text()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("SOLVER.BASE_LR", 0.5),
        ("STAGES.base.SOLVER.MAX_ITER", 8),
        ("STAGES.scenes.SOLVER.STEPS", 3),
        ("SEED", 2),
    ],
)
def test_a_changed_config_is_refused_by_name(key, value, copied, fails):
    assert ".".join(key.split(".")[-2:]) in fails(copied, {key: value}, "--resume")


def test_a_finished_run_takes_a_longer_schedule_and_another_stage(copied, shapes, tmp_path):
    settings = {"STAGES.scenes.SOLVER.MAX_ITER": 9, "STAGES.more": "{SOLVER.MAX_ITER: 1}"}
    run_smoke(shapes, copied, settings, "--resume")
    assert_same_weights(copied, run_smoke(shapes, tmp_path / "whole", settings))


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_corrupt_last_checkpoint_falls_back_and_says_so(damage, copied, smoke_run, shapes):
    path = copied / "scenes" / "model_final.pth"
    data, middle = path.read_bytes(), path.stat().st_size // 2
    path.write_bytes(
        data[:middle] + (b"" if damage == "cut" else bytes(2000) + data[middle + 2000 :])
    )
    run_smoke(shapes, copied, None, "--resume")
    assert "Going back" in (copied / "log.txt").read_text()
    assert_same_weights(copied / "scenes", smoke_run)


def test_a_full_disk_leaves_the_last_checkpoint(shapes, smoke_run, tmp_path, monkeypatch, fails):
    save = torch.save

    def fill_up(content, file):
        if content["step"] == 4:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(content, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fill_up)
        assert "No space left" in fails(tmp_path)
    assert [path.name for path in (tmp_path / "base").glob("*model*")] == ["model_0000002.pth"]
    assert_same_weights(run_smoke(shapes, tmp_path, None, "--resume"), smoke_run)


@pytest.mark.parametrize("period", [1, 2])
def test_a_diverged_run_saves_nothing_that_is_not_finite(period, tmp_path, fails):
    settings = {"STAGES.mosaic.SOLVER.BASE_LR": 1e39, "SOLVER.CHECKPOINT_PERIOD": period}
    assert "diverged" in fails(tmp_path, settings)
    for path in tmp_path.glob("*/*.pth"):
        assert all(value.isfinite().all() for value in weights_of(path).values())


def test_a_failure_in_scoring_costs_neither_weights_nor_predictions(
    shapes, smoke_run, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(Scorer, "__call__", None)
        run_smoke(shapes, tmp_path)
    assert read_json(tmp_path / "base" / "predictions_val.json") == read_json(
        smoke_run / "base" / "predictions_val.json"
    )
    run_smoke(shapes, tmp_path, None, "--resume")
    assert read_json(tmp_path / "base" / "results.json") == read_json(
        smoke_run / "base" / "results.json"
    )


def test_a_plain_run_can_take_mosaic_stages_later(shapes, tmp_path):
    run_smoke(shapes, tmp_path, {"STAGES": "{}", "DATASETS.OBJECT_CENTRIC": ""})
    trained = weights_of(tmp_path)
    stages = {"STAGES": "{}", "STAGES.train": "{}", "STAGES.mosaic": "{INPUT.MOSAIC.SHARE: 1}"}
    run_smoke(shapes, tmp_path, stages, "--resume")
    torch.testing.assert_close(weights_of(tmp_path / "train"), trained, atol=0, rtol=0)
    assert torch.load(tmp_path / "model_final.pth")["stage"] == "mosaic"
