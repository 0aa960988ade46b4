import shutil

import numpy as np
import pytest
import torch
from helpers import read_json
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from longtail import Detector
from longtail.cli import main
from longtail.errors import UserError


@pytest.fixture(scope="module")
def detector(learned_run, tmp_path_factory):
    alone = shutil.copy(learned_run / "model_final.pth", tmp_path_factory.mktemp("alone"))
    return Detector.load(alone, ["FAST_PATH", False])


@pytest.fixture
def picture(learned_run):
    return learned_run.parent / "data" / "images" / "val_00002.jpg"


def test_a_short_run_learns(learned_run):
    (scores,) = read_json(learned_run / "results.json").values()
    assert scores["bbox"]["AP50"] > 35 and scores["segm"]["AP50"] > 35


def test_every_kind_of_input_gives_the_same_instances(detector, picture):
    rgb = np.asarray(Image.open(picture))
    first, *others = detector([picture, str(picture), Image.open(picture), rgb])
    assert len(first) > 0 and first.pred_masks.shape[1:] == (96, 128) and first.scores.min() >= 0.3
    for other in others:
        torch.testing.assert_close(
            other.pred_boxes.tensor, first.pred_boxes.tensor, atol=0.3, rtol=0
        )
    assert detector.class_names[0] == "red disc" and len(detector(rgb, threshold=1.1)) == 0
    with pytest.raises(UserError, match="uint8 RGB"):
        detector(rgb / 255)


def test_the_command_takes_files_folders_and_patterns(
    detector, picture, learned_run, tmp_path, capsys
):
    for name in ("a/one.jpg", "a/deep/one.jpg", "b/<two>.PNG", "b/left.jpg", "three.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(picture, tmp_path / name)
    (tmp_path / "a" / "broken.jpg").touch()
    inputs = [
        tmp_path / "a",
        tmp_path / "b" / "*.PNG",
        tmp_path / "three.jpg",
        tmp_path / "a" / "one.jpg",
    ]
    with pytest.raises(SystemExit, match="1"):
        main(
            [
                "predict",
                str(learned_run),
                *map(str, inputs),
                "--output",
                str(tmp_path / "out"),
                "--set",
                "FAST_PATH",
                "False",
            ]
        )
    assert "broken.jpg" in capsys.readouterr().err

    found = COCO(tmp_path / "out" / "predictions.json")
    names = ["a/deep/one.jpg", "a/one.jpg", "b/<two>.PNG", "three.jpg"]
    assert sorted(image["file_name"] for image in found.imgs.values()) == names
    assert len(list((tmp_path / "out" / "pictures").rglob("*.jpg"))) == 4
    best, expected = found.imgToAnns[1][0], detector(picture)
    assert found.cats[best["category_id"]]["name"] == detector.class_names[expected.pred_classes[0]]
    assert best["score"] == pytest.approx(expected.scores[0].item(), abs=1e-4)
    assert (coco_mask.decode(best["segmentation"]) == expected.pred_masks[0].numpy()).all()


@pytest.mark.parametrize(
    "arguments", [["gone.pth", "{picture}"], ["{run}", "nothing/*.jpg"], ["{picture}", "{picture}"]]
)
def test_bad_input_is_named(arguments, picture, learned_run, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(
            [
                "predict",
                *(a.format(picture=picture, run=learned_run) for a in arguments),
                "--output",
                str(tmp_path),
            ]
        )
    assert capsys.readouterr().err.startswith("Error: ")
