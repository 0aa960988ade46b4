"""A run that evaluates as it goes keeps its best checkpoint."""

import pytest
import torch
from helpers import read_json, run_smoke

from longtail.config import load_config, stages_of
from longtail.engine.evaluator import Evaluator

pytestmark = pytest.mark.usefixtures("no_report")

SETTINGS = {"STAGES": "{}", "TEST.EVAL_PERIOD": 1, "SOLVER": "{MAX_ITER: 4, KEEP_CHECKPOINTS: 1}"}


class Killed(BaseException):
    pass


@pytest.fixture
def box_ap(monkeypatch):
    """The AP that each step is given. With none, the run is killed while it evaluates."""
    by_step, evaluate = {}, Evaluator.__call__

    def with_set_score(evaluator, model, weights, folder):
        if weights.step not in by_step:
            raise Killed
        evaluation = evaluate(evaluator, model, weights, folder)
        for scores in evaluation.results.values():
            scores["bbox"]["AP"] = by_step[weights.step]
        return evaluation

    monkeypatch.setattr(Evaluator, "__call__", with_set_score)
    return by_step


@pytest.mark.parametrize(("scores", "best"), [([9, 5, 7, 8], 1), ([5, 9, 7, 8], 2)])
def test_the_best_survives_a_kill_during_an_evaluation(scores, best, box_ap, shapes, tmp_path):
    box_ap[1] = scores[0]
    with pytest.raises(Killed):
        run_smoke(shapes, tmp_path, SETTINGS)
    box_ap.update(enumerate(scores, 1))
    run_smoke(shapes, tmp_path, SETTINGS, "--resume")
    steps = [torch.load(tmp_path / f"model_{name}.pth")["step"] for name in ("best", "final")]
    (results,) = read_json(tmp_path / "train" / "best" / "results.json").values()
    assert steps == [best, 4] and results["bbox"]["AP"] == 9
    assert "train (best)" in (tmp_path / "log.txt").read_text()


def test_the_best_is_scored_again_when_the_test_changes(box_ap, shapes, tmp_path):
    settings = SETTINGS | {"SOLVER.MAX_ITER": 2}
    box_ap.update({1: 9, 2: 5})
    run_smoke(shapes, tmp_path, settings)
    box_ap.update({1: 2, 2: 3})
    run_smoke(shapes, tmp_path, settings | {"INPUT.MIN_SIZE_TEST": 32}, "--resume")
    assert torch.load(tmp_path / "model_best.pth")["step"] == 2


def test_the_longer_training_control_keeps_its_best():
    assert stages_of(load_config("lvis_v0.5/faster/longer"))[-1].cfg.TEST.EVAL_PERIOD
