"""Results files as detectors and scripts write them."""

import json
import math

import numpy as np
import pytest
from helpers import write_json
from pycocotools import mask as coco_mask

from longtail.cli import main

BOXES = [[10, 10, 30, 20], [40, 30, 40, 10]]


def rle(x, y, width, height):
    mask = np.zeros((80, 100), np.uint8, order="F")
    mask[y : y + height, x : x + width] = 1
    return {"size": [80, 100], "counts": coco_mask.encode(mask)["counts"].decode()}


@pytest.fixture
def truth():
    return {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 100, "height": 80} for n in (1, 2)],
        "categories": [{"id": 1, "name": "bolt"}, {"id": 2, "name": "washer"}],
        "annotations": [
            {"image_id": n, "category_id": n, "bbox": box, "segmentation": rle(*box)}
            for n, box in enumerate(BOXES, 1)
        ],
    }


@pytest.fixture
def found(truth):
    return [annotation | {"score": 0.9} for annotation in truth["annotations"]]


@pytest.fixture
def score(truth, tmp_path, capsys):
    def run(results):
        files = write_json(tmp_path / "t.json", truth), write_json(tmp_path / "r.json", results)
        main(["score", *map(str, files), "--json"])
        return {kind: round(s["AP"]) for kind, s in json.loads(capsys.readouterr().out).items()}

    return run


def test_a_missing_box_comes_from_the_mask(found, score):
    del found[1]["bbox"]
    assert score(found) == {"bbox": 100, "segm": 100}


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize(
    "fields",
    [
        {"score": "nan"},
        {"score": math.nan},
        {"bbox": [1, 2, math.inf, 4]},
        {"bbox": None, "segmentation": None},
        {"segmentation": None},
        {"segmentation": {"size": [80, 100], "counts": "  zz"}},
        {"segmentation": {"size": [80, 100], "counts": rle(*BOXES[0])["counts"][:9]}},
    ],
)
def test_a_bad_record_is_named(fields, number, found, score, capsys):
    found[number] |= fields
    with pytest.raises(SystemExit):
        score(found)
    assert f"detection {number}" in capsys.readouterr().err


def test_a_coco_file_of_detections_is_paired_by_names_and_not_by_ids(found, score):
    names = ["val/2.png", "val/1.png", "train/9.png"]
    renumbered = [d | {key: 3 - d[key] for key in ("image_id", "category_id")} for d in found]
    file = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(names, 1)],
        "categories": [{"id": n, "name": c} for n, c in enumerate(["washer", "bolt", "nut"], 1)],
        "annotations": [found[0] | {"image_id": 3}, found[0] | {"category_id": 3}, *renumbered],
    }
    assert score(file) == {"bbox": 100, "segm": 100}


def test_a_coco_file_of_other_images_is_refused(truth, found, score, capsys):
    images = [image | {"file_name": f"x{image['id']}.png"} for image in truth["images"]]
    with pytest.raises(SystemExit):
        score(truth | {"images": images, "annotations": found})
    assert "none of its images" in capsys.readouterr().err


def test_the_ids_of_dropped_and_merged_categories_stay_valid(truth, found, score):
    for category in truth["categories"]:
        category["supercategory"] = "parts"
    truth["categories"] += [{"id": 0, "name": "parts"}, {"id": 7, "name": "washer"}]
    results = [found[0] | {"category_id": 0}, found[0], found[1] | {"category_id": 7}]
    assert score(results) == {"bbox": 100, "segm": 100}


def test_an_image_with_two_ids_is_scored_once(truth, found, score):
    truth["images"][1]["file_name"] = "1.png"
    truth["annotations"][1]["category_id"] = 1
    found[1] |= {"category_id": 1, "score": 0.5}
    assert score([d | {"image_id": n} for n in (1, 2) for d in found])["bbox"] == 100
