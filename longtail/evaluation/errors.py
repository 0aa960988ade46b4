"""Why objects were missed, and what the false alarms were.

A detector reports hundreds of faint boxes an image, so only its confident ones are judged: of a
class with n objects, the n best. This is Hoiem et al.'s rule (2012), and needs no threshold.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import hotcoco
import numpy as np

from longtail.data.store import Store, ranks
from longtail.evaluation.matching import Task
from longtail.evaluation.outcomes import Outcomes
from longtail.structures.predictions import Predictions

HIT, NEAR = 0.5, 0.1  # IoUs


class Verdict(IntEnum):
    CORRECT = 0
    LOOSE_BOX = 1
    WRONG_CLASS = 2
    DUPLICATE = 3
    BACKGROUND = 4
    MISSED = 5

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Errors(NamedTuple):
    objects: np.ndarray
    """Each object's verdict, or -1 for a crowd."""
    taken_for: np.ndarray
    """The category of the best detection on each object, or -1."""
    confident: np.ndarray
    """The confident detections, as rows of the task's."""
    detections: np.ndarray
    """Their verdicts."""


def classify_errors(store: Store, results: Predictions, task: Task, outcomes: Outcomes) -> Errors:
    judged = np.flatnonzero(outcomes.right[0] | outcomes.wrong[0])
    quota = np.bincount(outcomes.object_category, minlength=task.num_categories)
    judged = judged[ranks(outcomes.category[judged]) < quota[outcomes.category[judged]]]
    confident, matched = outcomes.row[judged], outcomes.matched[judged]
    boxes, category = task.detections.boxes[confident], task.detections.category[confident]

    taken_for = _best_category_on_each_object(store, results)
    is_mistaken = (taken_for >= 0) & (taken_for != store.category)
    objects = np.where(is_mistaken, Verdict.WRONG_CLASS, Verdict.MISSED)
    detections = np.full(len(confident), Verdict.BACKGROUND)
    for own, there in _by_image(store, task.detections.image[confident]):
        iou = _iou(boxes[own], store.boxes[there])
        same = iou * (category[own, None] == store.category[there])
        loose = (same >= NEAR) & (same < HIT) & (matched[own, None] < 0)
        objects[there[loose.any(0)]] = Verdict.LOOSE_BOX
        detections[own] = np.select(
            [same.max(1) >= HIT, iou.max(1) >= HIT, loose.any(1)],
            [Verdict.DUPLICATE, Verdict.WRONG_CLASS, Verdict.LOOSE_BOX],
            Verdict.BACKGROUND,
        )
    objects[matched[matched >= 0]] = detections[matched >= 0] = Verdict.CORRECT
    return Errors(np.where(store.crowd, -1, objects), taken_for, confident, detections)


def confusions(
    store: Store, results: Predictions, thresholds: np.ndarray
) -> Counter[tuple[int, int]]:
    """How many objects of each category were taken for each other, at these score thresholds.

    An object is taken for the class of the best detection on it. A detection that is also on an
    object of its own class is no mistake, since objects overlap.
    """
    shown = replace(results, masks=None)[results.scores >= thresholds[results.category]]
    pairs: Counter[tuple[int, int]] = Counter()
    for own, there in _by_image(store, shown.image):
        covers = _iou(shown.boxes[own], store.boxes[there]) >= HIT
        same = shown.category[own, None] == store.category[there]
        covers &= same | ~(covers & same).any(1, keepdims=True)
        best = own[np.where(covers, shown.scores[own, None], -np.inf).argmax(0)]
        true, predicted = store.category[there], shown.category[best]
        wrong = covers.any(0) & (true != predicted) & ~store.crowd[there]
        pairs.update(zip(true[wrong].tolist(), predicted[wrong].tolist(), strict=True))
    return pairs


def _best_category_on_each_object(store: Store, results: Predictions) -> np.ndarray:
    """Among all detections, since a mistaken class is seldom one that the image was checked for."""
    categories = np.full(len(store.category), -1)
    for own, there in _by_image(store, results.image):
        covers = _iou(results.boxes[own], store.boxes[there]) >= HIT
        best = own[np.where(covers, results.scores[own, None], -np.inf).argmax(0)]
        categories[there] = np.where(covers.any(0), results.category[best], -1)
    return categories


def _by_image(store: Store, images: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each image that has both: its rows of `images`, and its objects."""
    ends = np.bincount(images, minlength=len(store)).cumsum()
    for image, rows in enumerate(np.split(np.argsort(images, kind="stable"), ends[:-1])):
        if len(rows) and len(objects := store.objects(image)):
            yield rows, objects


def _iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return hotcoco.mask.bbox_iou(first, second, np.zeros(len(second), bool))
