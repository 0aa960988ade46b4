"""What every command does to the files that are already in its output folder."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import smoke_arguments, write_json

from longtail import demo
from longtail.cli import COMMANDS, main
from longtail.cli.reporting import reporting
from longtail.data.synthetic import dataset_files
from longtail.inference.video import write_video
from longtail.outputs import Outputs

BEFORE_WORK = {".lock", "log.txt", ".longtail-train"}
QUICK = {"STAGES": "{}", "SOLVER.MAX_ITER": 2, "SOLVER.STEPS": [], "SOLVER.CHECKPOINT_PERIOD": 1}


@pytest.fixture(autouse=True)
def empty_charts(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture(scope="module")
def commands(shapes, smoke_run, decoupled_run, tmp_path_factory):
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
        "report": lambda out: [
            "report",
            smoke_run,
            "--output",
            out / "notes.html",
            "--table",
            out / "t.md",
        ],
        "export": lambda out: ["export", smoke_run, "--output", out],
        "export onnx": lambda out: ["export", smoke_run, "--format", "onnx", "--output", out],
        "mosaic": lambda out: ["mosaic", classes, "--count", 2, "--output", out],
        "pseudo-label": lambda out: [
            *("pseudo-label", smoke_run, classes, *every_box, "--output", out / "labels.json")
        ],
        "add-classes": lambda out: [
            *("add-classes", decoupled_run, "--object-centric", classes, "--output", out)
        ],
        "coco-lt": lambda out: ["coco-lt", coco, "--output", out / "split.json"],
    }


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


WRITERS = ["train", "eval-only", "predict", "report", "export", "export onnx", "mosaic"]
WRITERS += ["add-classes", "pseudo-label", "coco-lt"]


@pytest.mark.parametrize("name", WRITERS)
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
        if file.name == ".lock" or file.name.startswith("events."):  # never replaced, so no matter
            assert run(folder) == "" and (folder / file).read_text() == "mine"
            continue
        assert str(folder / file) in run(folder)
        after = files_in(folder)
        assert after.pop(file) == b"mine"
        assert set(map(str, after)) <= BEFORE_WORK, "it must refuse before it does any work"

    moved = shutil.copytree(tmp_path / "first", tmp_path / "moved", copy_function=shutil.copyfile)
    (moved / "mine.txt").write_text("mine")
    assert run(moved) == ""
    assert files_in(moved).keys() == {*written, Path("mine.txt")}

    file = max(written, key=lambda file: file.name)  # which is not a hidden one
    (moved / file).write_text("edited")
    assert str(moved / file) in run(moved)
    assert (moved / file).read_text() == "edited"


def test_the_other_commands_write_nothing(shapes, smoke_run, tmp_path, monkeypatch):
    assert COMMANDS.keys() - WRITERS == {"check", "score", "doctor"}, "add it to a test here"
    monkeypatch.chdir(shutil.copytree(shapes, tmp_path / "data"))
    shutil.copy(smoke_run / "scenes/predictions_val.json", ".")
    before = files_in(tmp_path)
    main(["check", "val.json", "--images", "images", "--object-centric", "object_centric"])
    main(["score", "val.json", "predictions_val.json"])
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["detections.png", "data/val.json", "predictions/predictions.json", "run/config.yaml"]
)
def test_the_demo_refuses_too(name, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "dataset_files", lambda *_, **__: dataset_files(12, 9, 1))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit), reporting():
        demo.demo(tmp_path)
    assert str(tmp_path / name) in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine" and not any(tmp_path.rglob("*.pth"))


@pytest.mark.parametrize("name", ["report", "export", "mosaic", "pseudo-label", "coco-lt"])
def test_output_with_no_manifest_is_known_by_its_content(name, commands, tmp_path):
    """As the first release wrote it."""
    arguments = list(map(str, commands[name](tmp_path)))[: -2 if name == "report" else None]
    main(arguments)
    (tmp_path / f".longtail-{name}").unlink()
    changes = {"mosaic": ["--count", "1"], "pseudo-label": ["--method", "detector"]}
    main(arguments + changes.get(name, []))
    assert (tmp_path / f".longtail-{name}").exists()
    assert not (tmp_path / "images/0000002.jpg").exists()


def test_no_command_replaces_its_own_input(commands, tmp_path, capsys):
    split, mosaics = tmp_path / "split.json", tmp_path / "annotations.json"
    for name, again in (
        ("coco-lt", ["coco-lt", split, "--output", split]),
        ("mosaic", ["mosaic", mosaics, "--output", tmp_path]),
    ):
        main(list(map(str, commands[name](tmp_path))))
        with pytest.raises(SystemExit):
            main(list(map(str, again)))
        assert "is an input" in capsys.readouterr().err


def test_a_successful_export_logs_no_traceback(commands, tmp_path, monkeypatch):
    """iopath logs one from its first use in a process, so the export must not use it."""
    monkeypatch.delattr("iopath.common.file_io.PathManager.open")
    main(list(map(str, commands["export"](tmp_path))))
    assert (tmp_path / "model.pth").exists()
