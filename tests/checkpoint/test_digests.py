"""A run knows its annotations by their content."""

import copy
import json

import pytest
from helpers import read_json

from longtail.checkpoint import digests
from longtail.data.datasets import load_dataset


def training_digest(file, shapes, folder, indent=None):
    (folder / "saved.json").write_text(json.dumps(file, indent=indent))
    dataset = load_dataset(str(folder / "saved.json"), str(shapes / "images"))
    return digests.digest_of_training_annotations([dataset])


def renumber(file):
    for record in (*file["images"], *file["categories"]):
        record["id"] = 100 - record["id"]
    for record in file["annotations"]:
        record.update(image_id=100 - record["image_id"], category_id=100 - record["category_id"])


@pytest.mark.parametrize("max_masks", [20_000, 10])
def test_another_way_of_saving_is_the_same_data(max_masks, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "MAX_MASKS", max_masks)
    file = read_json(shapes / "train.json")
    other = copy.deepcopy(file)
    renumber(other)
    other["annotations"].reverse()
    other["categories"][0]["supercategory"] = "shape"
    assert training_digest(other, shapes, tmp_path, 2) == training_digest(file, shapes, tmp_path)


def move_box(first, _):
    first["bbox"][0] += 0.5


def move_mask(first, _):
    first["segmentation"][0][0] += 0.5


def swap(field):
    def change(first, last):
        assert first[field] != last[field]
        first[field], last[field] = last[field], first[field]

    return change


@pytest.mark.parametrize("change", [move_box, move_mask, swap("image_id"), swap("category_id")])
def test_a_change_that_keeps_every_count_is_other_data(change, shapes, tmp_path):
    file = read_json(shapes / "train.json")
    before, first = training_digest(file, shapes, tmp_path), file["annotations"][0]
    change(first, [a for a in file["annotations"] if a["category_id"] != first["category_id"]][-1])
    assert training_digest(file, shapes, tmp_path) != before
