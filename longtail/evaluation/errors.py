"""Why objects were missed, and what the false alarms were.

A detector reports hundreds of faint boxes an image, so only its confident ones are judged: of a
class with n objects, the n best. This is Hoiem et al.'s rule (2012), and needs no threshold.
"""

from enum import IntEnum
from typing import NamedTuple

import hotcoco
import numpy as np

from longtail.data.store import Store
from longtail.evaluation.matching import Task
from longtail.evaluation.outcomes import Outcomes
from longtail.evaluation.results import Results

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


def classify_errors(store: Store, results: Results, task: Task, outcomes: Outcomes) -> Errors:
    judged = np.flatnonzero(outcomes.right[0] | outcomes.wrong[0])
    category = outcomes.category[judged]
    rank = np.arange(len(judged)) - np.searchsorted(category, category)
    judged = judged[
        rank < np.bincount(outcomes.object_category, minlength=task.num_categories)[category]
    ]
    confident, matched = outcomes.row[judged], outcomes.matched[judged]

    objects, taken_for = (
        np.full(len(store.category), Verdict.MISSED),
        np.full(len(store.category), -1),
    )
    detections = np.full(len(confident), Verdict.BACKGROUND)
    by_image = zip(
        _rows_by_image(task.detections.image[confident], len(store)),
        _rows_by_image(results.image, len(store)),
        strict=True,
    )
    for image, (own, every) in enumerate(by_image):
        there = store.objects(image)
        if not (len(there) and len(every)):
            continue
        # What an object was taken for is looked up among all detections, checked or not.
        covers = _iou(results.boxes[every], store.boxes[there]) >= HIT
        best = every[np.where(covers, results.scores[every, None], -np.inf).argmax(0)]
        taken_for[there] = np.where(covers.any(0), results.category[best], -1)
        objects[there[(taken_for[there] >= 0) & (taken_for[there] != store.category[there])]] = (
            Verdict.WRONG_CLASS
        )
        if len(own):
            iou = _iou(task.detections.boxes[confident[own]], store.boxes[there])
            same = iou * (task.detections.category[confident[own], None] == store.category[there])
            loose = (same >= NEAR) & (matched[own, None] < 0)
            objects[there[(loose & (same < HIT)).any(0)]] = Verdict.LOOSE_BOX
            kinds = [same.max(1) >= HIT, iou.max(1) >= HIT, loose.any(1)]
            verdicts = [Verdict.DUPLICATE, Verdict.WRONG_CLASS, Verdict.LOOSE_BOX]
            detections[own] = np.select(kinds, verdicts, Verdict.BACKGROUND)
    objects[matched[matched >= 0]] = detections[matched >= 0] = Verdict.CORRECT
    return Errors(np.where(store.crowd, -1, objects), taken_for, confident, detections)


def _rows_by_image(images: np.ndarray, count: int) -> list[np.ndarray]:
    return np.split(
        np.argsort(images, kind="stable"), np.bincount(images, minlength=count).cumsum()[:-1]
    )


def _iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return hotcoco.mask.bbox_iou(first, second, np.zeros(len(second), bool))
