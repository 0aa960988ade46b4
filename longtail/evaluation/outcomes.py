"""Which detections were right, and AP from that under any weighting of the images."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from longtail.data.records import without_gc
from longtail.evaluation.matching import Task, evaluate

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
        assert found.scores is not None and objects.crowd is not None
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
    def _starts(self) -> np.ndarray:
        return np.searchsorted(self.category, np.arange(self.num_categories))

    def _curve(self, step: int, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """At each right detection: its category, the recall, and the best precision from there."""
        rows, own = np.flatnonzero(self.right[step]), weights[self.image]
        category = self.category[rows]
        hits, misses = (
            (total := np.concatenate([[0], (own * flags[step]).cumsum()]))[rows + 1]
            - total[self._starts[category]]
            for flags in (self.right, self.wrong)
        )
        objects = self._objects(weights)
        precision = hits / np.maximum(hits + misses, 1)
        # Lowering each category by 2 keeps a running maximum from leaking into the one before.
        envelope = np.maximum.accumulate((precision - 2 * category)[::-1])[::-1] + 2 * category
        return category, hits / np.maximum(objects[category], 1), envelope

    def _objects(self, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self.object_category, weights[self.object_image], self.num_categories)

    def by_threshold(self, weights: np.ndarray) -> np.ndarray:
        """AP [IoU thresholds, categories] with each image `weights` times; NaN if undefined."""
        total = np.zeros((THRESHOLDS, self.num_categories))
        for step in range(THRESHOLDS):
            category, recall, precision = self._curve(step, weights)
            reached = np.searchsorted(RECALLS, recall, "right")
            new = np.where(np.diff(category, prepend=-1) > 0, reached, np.diff(reached, prepend=0))
            total[step] = np.bincount(category, precision * new, self.num_categories)
        return np.where(self._objects(weights) > 0, total / len(RECALLS), np.nan)

    def precision(self, step: int) -> np.ndarray:
        """[categories, recalls] at one IoU threshold. NaN for a category with no objects."""
        weights = np.ones(self.num_images, int)
        category, recall, precision = self._curve(step, weights)
        curves = np.zeros((self.num_categories, len(RECALLS)))
        np.maximum.at(curves, (category, np.searchsorted(RECALLS, recall, "right") - 1), precision)
        curves = np.maximum.accumulate(curves[:, ::-1], 1)[:, ::-1]
        return np.where(self._objects(weights)[:, None] > 0, curves, np.nan)


def resampled_ap(outcomes: Outcomes, resamples: int) -> np.ndarray:
    """[1 + resamples, categories]: AP, and then AP on images drawn with replacement.

    The draws depend on the number of images alone, so two runs' rows are paired.
    """
    rng, count = np.random.default_rng(0), outcomes.num_images
    draws = (np.bincount(rng.integers(0, count, count), minlength=count) for _ in range(resamples))
    return np.stack([outcomes.by_threshold(w).mean(0) for w in (np.ones(count, int), *draws)])
