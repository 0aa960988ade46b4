"""A run chooses score thresholds on its validation set, and its checkpoints carry them."""

import pytest
import torch
from helpers import read_json, run_smoke, write_json

from longtail.checkpoint.provenance import read_provenance
from longtail.checkpoint.weight_files import read_weights

pytestmark = pytest.mark.usefixtures("no_report")


def test_thresholds_reach_the_checkpoints_and_are_not_inherited(smoke_run, shapes, tmp_path):
    # With the model's own best detections as the ground truth, some are correct.
    found = read_json(smoke_run / "scenes" / "predictions_val.json")
    objects = [{key: d[key] for key in ("image_id", "category_id", "bbox")} for d in found[::10]]
    file = write_json(
        tmp_path / "val.json", read_json(shapes / "val.json") | {"annotations": objects}
    )
    settings = {"STAGES": "{}", "SOLVER": "{MAX_ITER: 1, BASE_LR: 0}", "TEST.EVAL_PERIOD": 5}
    run = tmp_path / "run"
    run_smoke(shapes, run, settings | {"MODEL.WEIGHTS": smoke_run, "DATASETS.TEST": file})

    thresholds = read_provenance(run)[str(file)].thresholds
    weights = read_weights(str(run))
    assert list(thresholds) == weights.classes.names and weights.thresholds == thresholds
    assert torch.load(run / "model_best.pth")["thresholds"] == thresholds

    run_smoke(shapes, run, settings | {"DATASETS.TEST": file}, "--resume")
    assert torch.load(run / "model_final.pth")["thresholds"] == thresholds
    run_smoke(shapes, run, settings, "--resume", "--eval-only")
    assert read_provenance(run / "eval")[str(shapes / "val.json")].thresholds == thresholds

    run_smoke(shapes, tmp_path / "tuned", settings | {"MODEL.WEIGHTS": run, "DATASETS.TEST": "()"})
    assert torch.load(tmp_path / "tuned" / "model_final.pth")["thresholds"] is None
