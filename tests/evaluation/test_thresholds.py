import numpy as np
import pytest
from helpers import write_json

from longtail.data.cache import load_store
from longtail.evaluation.protocol import Protocol
from longtail.evaluation.results import read_results
from longtail.evaluation.thresholds import Matches, choose_thresholds

BOXES = {"a": [0, 0, 20, 20], "b": [40, 0, 20, 20], "elsewhere": [0, 50, 20, 20]}


def simulated(rng, offsets, counts):
    """Classes whose scores are too high by `offsets`, in logits."""
    category = np.repeat(np.arange(len(counts)), counts)
    logits = rng.normal(-2, 2, len(category))
    is_correct = rng.random(len(category)) < 1 / (1 + np.exp(-logits))
    scores = 1 / (1 + np.exp(-logits - np.array(offsets)[category]))
    return Matches(category, scores, is_correct, np.bincount(category, is_correct).astype(int) + 1)


def test_classes_with_enough_objects_get_their_own_and_the_rest_share_one():
    rng, model = np.random.default_rng(0), ([2, 0, 0] + [-2] * 20, [1000, 1000, 1000] + [20] * 20)
    pooled, own = simulated(rng, *model).choose()
    assert own[0] > max(own[1:3]) and min(own[1:3]) > pooled and set(own[3:]) == {pooled}
    held_out = simulated(rng, *model)
    best_single = max(held_out.at(np.full(23, t)).total().f1 for t in np.linspace(0, 1, 101))
    assert held_out.at(own).total().f1 > best_single


@pytest.fixture
def files(tmp_path):
    """Three images with an object of class a, and the given detections of it in each."""

    def make(detections, image_fields=None, crowd=False):
        images = [{"id": n, "height": 99, "width": 99, "file_name": f"{n}.jpg"} for n in (1, 2, 3)]
        objects = [{"image_id": n, "category_id": 1, "bbox": BOXES["a"]} for n in (1, 2, 3)]
        if crowd:
            objects += [own | {"bbox": BOXES["elsewhere"], "iscrowd": 1} for own in objects]
        content = {
            "images": [image | (image_fields or {}) for image in images],
            "annotations": objects,
            "categories": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}],
        }
        store = load_store(write_json(tmp_path / "val.json", content))
        records = [
            {"image_id": n, "category_id": category, "bbox": BOXES[box], "score": score}
            for n in (1, 2, 3)
            for category, box, score in detections
        ]
        results = read_results(write_json(tmp_path / "found.json", records), store)
        return store, results, Protocol.of(store)

    return make


def test_the_threshold_separates_correct_from_wrong_for_every_class_of_the_model(files):
    thresholds = choose_thresholds(*files([(1, "a", 0.9), (1, "elsewhere", 0.6)]), ["new", "a"])
    assert list(thresholds) == ["new", "a"] and 0.65 < thresholds["a"] == thresholds["new"] < 0.85


@pytest.mark.parametrize("detections", [[], [(1, "elsewhere", 0.6)]])
def test_there_is_none_without_a_correct_detection(files, detections):
    assert choose_thresholds(*files(detections), ["a"]) is None


@pytest.mark.parametrize(
    ("settings", "wrong"),
    [
        ({}, [3, 3]),
        ({"crowd": True}, [0, 3]),
        ({"image_fields": {"neg_category_ids": [], "not_exhaustive_category_ids": [1]}}, [0, 0]),
        ({"image_fields": {"neg_category_ids": [2], "not_exhaustive_category_ids": [1]}}, [0, 3]),
    ],
)
def test_what_the_labels_cannot_judge_is_not_counted(files, settings, wrong):
    detections = [(1, "a", 0.5), (1, "elsewhere", 0.9), (2, "b", 0.9)]
    counts = Matches.of(*files(detections, **settings)).at(np.zeros(2))
    assert counts.correct.tolist() == counts.objects.tolist() == [3, 0]
    assert (counts.detections - counts.correct).tolist() == wrong
