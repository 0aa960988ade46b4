"""`longtail train DATASET`, with no yaml."""

import shutil

import pytest
import torch
from helpers import read_json, run_smoke, write_json

from longtail.cli import main
from longtail.config import validate
from longtail.engine.own_data import OwnData

pytestmark = pytest.mark.usefixtures("no_report")

TINY = ["--config-file", "smoke", "STAGES", "{}", "SOLVER.MAX_ITER", "2", "MODEL.DEVICE", "cpu"]


@pytest.fixture
def dataset(shapes, tmp_path, monkeypatch):
    """A training split alone, in the working directory."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes / "images", "my shapes", ignore=shutil.ignore_patterns("val_*"))
    shutil.copy(shapes / "train.json", "my shapes")
    return tmp_path / "my shapes"


def test_the_default_recipe_and_folder(dataset):
    validate(cfg := OwnData.configure(str(dataset / "train.json"), None, [], resume=True).cfg)
    assert (
        cfg.MODEL.META_ARCHITECTURE == "DecoupledDetector" and cfg.OUTPUT_DIR == "output/my shapes"
    )


def test_it_holds_out_images_and_resumes_on_them_after_a_move(dataset, shapes, tmp_path, capsys):
    main(["train", "my shapes", "--object-centric", str(shapes / "object_centric"), *TINY])
    log, run = capsys.readouterr().err, tmp_path / "output" / "my shapes"
    assert "No faults." in log and "Expected time" in log and "36 object-centric" in log
    assert "longtail predict 'output/my shapes' IMAGES" in log.splitlines()[-1]
    held_out = read_json(run / "split.json")["held_out_images"]
    assert len({d["image_id"] for d in read_json(run / "train/predictions_split_val.json")}) == len(
        held_out
    )

    run = run.rename(tmp_path / "moved run")
    main(["train", "moved run", "--resume", "SOLVER.MAX_ITER", "3"])
    dataset.rename("moved data")
    main(["train", "moved data", "--resume", "OUTPUT_DIR", "moved run", "SOLVER.MAX_ITER", "4"])
    assert "resuming after 3" in capsys.readouterr().err
    assert torch.load(run / "model_final.pth")["step"] == 4
    assert read_json(run / "split.json")["held_out_images"] == held_out


def test_a_faulty_dataset_is_refused_before_anything_is_written(dataset, tmp_path, capsys):
    file = read_json(dataset / "train.json")
    for annotation in file["annotations"]:
        annotation.update(bbox=[0.5, 0.5, 0.1, 0.1], segmentation=None, area=None)
    write_json(dataset / "train.json", file)
    with pytest.raises(SystemExit):
        main(["train", "my shapes", *TINY])
    assert "cannot be trained on" in capsys.readouterr().err and not (tmp_path / "output").exists()


def test_a_config_can_name_a_dataset_of_several_splits(shapes, tmp_path):
    settings = {"DATASETS.TRAIN": shapes, "DATASETS.TEST": shapes, "SOLVER.MAX_ITER": 1}
    run_smoke(shapes, tmp_path, settings | {"STAGES": "{}"})
    assert list(read_json(tmp_path / "results.json")) == [f"{shapes}:val"]
