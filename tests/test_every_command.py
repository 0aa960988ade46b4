"""What every command does to the files that are already in its output folder."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import smoke_arguments, write_json

from longtail.cli import main
from longtail.inference.video import write_video
from longtail.outputs import Outputs

QUICK = {"STAGES": "{}", "SOLVER.MAX_ITER": 2, "SOLVER.STEPS": [], "SOLVER.CHECKPOINT_PERIOD": 1}


@pytest.fixture(scope="module")
def commands(shapes, smoke_run, tmp_path_factory):
    """For each command that writes files, its arguments as a function of the output folder."""
    inputs = tmp_path_factory.mktemp("inputs")
    image, video, classes = (
        shapes / "images/val_00001.jpg",
        inputs / "a.mp4",
        shapes / "object_centric",
    )
    with write_video(Outputs(inputs, "test"), video, 10) as add_frame:
        add_frame(np.zeros((48, 64, 3), np.uint8))
    coco = {
        "images": [{"id": 1}],
        "categories": [{"id": n, "name": str(n)} for n in range(80)],
        "annotations": [{"image_id": 1, "category_id": n} for n in range(80)],
    }
    coco = write_json(inputs / "coco.json", coco)
    weights = {"MODEL.WEIGHTS": smoke_run / "model_final.pth"}
    every_box = ["PSEUDO_LABELS.THRESHOLD", 0]
    return {
        "train": lambda out: ["train", *smoke_arguments(shapes, out, QUICK, "--resume")],
        "eval-only": lambda out: ["train", *smoke_arguments(shapes, out, weights, "--eval-only")],
        "predict": lambda out: ["predict", smoke_run, image, video, "--yolo", "--output", out],
        "report": lambda out: ["report", smoke_run, "--output", out / "notes.html"],
        "export": lambda out: ["export", smoke_run, "--output", out],
        "export onnx": lambda out: ["export", smoke_run, "--format", "onnx", "--output", out],
        "mosaic": lambda out: ["mosaic", classes, "--count", 2, "--output", out],
        "pseudo-label": lambda out: [
            *("pseudo-label", smoke_run, classes, *every_box, "--output", out / "labels.json")
        ],
        "coco-lt": lambda out: ["coco-lt", coco, "--output", out / "split.json"],
    }


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


NAMES = ["predict", "report", "export", "export onnx", "mosaic", "pseudo-label", "coco-lt"]


@pytest.mark.parametrize("name", NAMES)
def test_a_users_files_survive_and_our_own_are_replaced(name, commands, tmp_path, capsys):
    def run(folder):
        """The error message, or nothing."""
        capsys.readouterr()
        try:
            main(list(map(str, commands[name](folder))))
        except SystemExit as stop:
            assert stop.code == 1
        return capsys.readouterr().err.partition("Error: ")[2]

    assert run(tmp_path / "first") == ""
    written = files_in(tmp_path / "first")
    assert len(written) > 1
    for number, file in enumerate(written):
        folder = tmp_path / str(number)
        (folder / file).parent.mkdir(parents=True)
        (folder / file).write_text("mine")
        assert str(folder / file) in run(folder)
        assert files_in(folder) == {file: b"mine"}, "it must refuse before it writes anything"

    moved = shutil.copytree(tmp_path / "first", tmp_path / "moved", copy_function=shutil.copyfile)
    (moved / "mine.txt").write_text("mine")
    assert run(moved) == ""
    assert files_in(moved).keys() == {*written, Path("mine.txt")}

    file = max(written, key=lambda file: file.name)
    (moved / file).write_text("edited")
    assert str(moved / file) in run(moved)
    assert (moved / file).read_text() == "edited"
