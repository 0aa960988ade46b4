"""Which detections were right, and AP from that under any weighting of the images."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from longtail.evaluation.matching import Task, evaluate
from longtail.garbage import without_gc

RECALLS = np.linspace(0, 1, 101)
THRESHOLDS = 10


@dataclass(frozen=True)
class Outcomes:
    """D detections, by category and then best first, and the objects that count."""

    num_images: int
    num_categories: int
    row: np.ndarray  # [D], among the task's detections
    image: np.ndarray  # [D]
    category: np.ndarray  # [D]
    matched: np.ndarray  # [D], the object found at an IoU of 0.5, or -1
    right: np.ndarray  # [IoU thresholds, D]
    wrong: np.ndarray  # the same; an ignored detection is neither
    object_image: np.ndarray
    object_category: np.ndarray

    @staticmethod
    @without_gc()
    def of(task: Task) -> "Outcomes":
        found, objects = task.detections, task.objects
        cells = [cell for cell in evaluate(task, by_size=False).eval_imgs if cell and cell["dtIds"]]
        matched = np.zeros((THRESHOLDS, len(found.image)), np.int64)
        ignored = np.zeros(matched.shape, bool)
        rows = np.array([number for cell in cells for number in cell["dtIds"]], int) - 1
        for step in range(THRESHOLDS):
            matched[step, rows] = [match for cell in cells for match in cell["dtMatches"][step]]
            ignored[step, rows] = [flag for cell in cells for flag in cell["dtIgnore"][step]]
        order = np.lexsort((found.image, -found.scores, found.category))
        right, wrong = (matched > 0) & ~ignored, (matched == 0) & ~ignored
        return Outcomes(
            len(task.sizes),
            task.num_categories,
            order,
            found.image[order],
            found.category[order],
            (matched[0] * right[0])[order] - 1,
            right[:, order],
            wrong[:, order],
            objects.image[~objects.crowd],
            objects.category[~objects.crowd],
        )

    @cached_property
    def _events(self) -> list["_Events"]:
        starts = np.searchsorted(self.category, np.arange(self.num_categories))
        events = []
        for right, wrong in zip(self.right, self.wrong, strict=True):
            rows, ignored = np.flatnonzero(right), np.flatnonzero(~right & ~wrong)
            category = self.category[rows]
            spans = np.stack([starts[category], rows + 1])
            among = (np.searchsorted(part, spans) for part in (rows, ignored))
            events.append(_Events(category, self.image[rows], self.image[ignored], spans, *among))
        return events

    def _curves(self, weights: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """For each IoU threshold, at each right detection: category, recall and best precision."""
        objects, everything = self._objects(weights).clip(1), _running(weights[self.image])
        for at in self._events:
            hits = _within(_running(weights[at.right_images]), at.right_spans)
            ignored = _within(_running(weights[at.ignored_images]), at.ignored_spans)
            precision = hits / (_within(everything, at.spans) - ignored).clip(1)
            # Lowering each category by 2 keeps a running maximum out of the one before.
            drop = 2 * at.category
            best = np.maximum.accumulate((precision - drop)[::-1])[::-1] + drop
            yield at.category, hits / objects[at.category], best

    def _objects(self, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self.object_category, weights[self.object_image], self.num_categories)

    def by_threshold(self, weights: np.ndarray) -> np.ndarray:
        """AP [IoU thresholds, categories] with each image `weights` times; NaN if undefined."""
        total = []
        for category, recall, precision in self._curves(weights):
            reached = np.searchsorted(RECALLS, recall, "right")
            new = np.where(np.diff(category, prepend=-1) > 0, reached, np.diff(reached, prepend=0))
            total.append(np.bincount(category, precision * new, self.num_categories))
        return np.where(self._objects(weights) > 0, np.array(total) / len(RECALLS), np.nan)

    def precision(self, step: int) -> np.ndarray:
        """[categories, recalls] at one IoU threshold. NaN for a category with no objects."""
        weights = np.ones(self.num_images, int)
        category, recall, precision = list(self._curves(weights))[step]
        curves = np.zeros((self.num_categories, len(RECALLS)))
        np.maximum.at(curves, (category, np.searchsorted(RECALLS, recall, "right") - 1), precision)
        curves = np.maximum.accumulate(curves[:, ::-1], 1)[:, ::-1]
        return np.where(self._objects(weights)[:, None] > 0, curves, np.nan)


class _Events(NamedTuple):
    """The right and the ignored detections at one threshold. Most are neither, and only counted.

    A span is [2, right detections]: from the first of a category, through one that is right.
    """

    category: np.ndarray
    right_images: np.ndarray
    ignored_images: np.ndarray
    spans: np.ndarray
    right_spans: np.ndarray
    ignored_spans: np.ndarray


def _running(values: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], values.cumsum()])


def _within(running: np.ndarray, spans: np.ndarray) -> np.ndarray:
    return running[spans[1]] - running[spans[0]]


def resampled_ap(outcomes: Outcomes, resamples: int) -> np.ndarray:
    """[1 + resamples, categories]: AP, and then AP on images drawn with replacement.

    The draws depend on the number of images alone, so two runs' rows are paired.
    """
    rng, count = np.random.default_rng(0), outcomes.num_images
    draws = (np.bincount(rng.integers(0, count, count), minlength=count) for _ in range(resamples))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return np.stack(list(pool.map(outcomes.by_threshold, (np.ones(count, int), *draws)))).mean(
            1
        )
