"""Choosing each class's score threshold on a validation set, for the best F1 over all objects.

A detection raises that F1 exactly when its chance of being correct exceeds half the best F1. So one
overall threshold is chosen first, which gives that level. A class with enough objects then moves
its own to where its detections reach the level, and the other classes move together, as a pool.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longtail.data.store import Store
from longtail.evaluation.matching import tasks_in_pieces
from longtail.evaluation.outcomes import Outcomes
from longtail.evaluation.protocol import Protocol
from longtail.structures.predictions import Predictions

DEFAULT_THRESHOLD = 0.3  # for a checkpoint that has none of its own
MIN_OBJECTS = 10  # for a class, or the pool, to get a threshold of its own

# Thresholds are searched in logits, where scores are spread about evenly.
_LOGITS = np.linspace(-7, 7, 281)
_CANDIDATES = 1 / (1 + np.exp(-_LOGITS))
_SMOOTHING = 0.25  # in logits; without it, the best threshold follows single detections
_PULL = 0.5  # the correct detections that it takes to move one logit from the overall threshold


class Counts(NamedTuple):
    """Of the detections that reach a threshold. Each is an array, or a number."""

    correct: np.ndarray
    detections: np.ndarray
    objects: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return _ratio(self.correct, self.detections)

    @property
    def recall(self) -> np.ndarray:
        return _ratio(self.correct, self.objects)

    @property
    def f1(self) -> np.ndarray:
        return _ratio(2 * self.correct, self.detections + self.objects)

    def total(self, classes: np.ndarray | slice = slice(None)) -> "Counts":
        """Summed over all classes, or over some."""
        return Counts(*(counts[classes].sum(0) for counts in self))


@dataclass(frozen=True)
class Matches:
    """Whether each detection's box is correct at an IoU of 0.5.

    Those that the protocol ignores are left out: a detection on a crowd, of a class that its image
    was not checked for, or unmatched where its class is not labelled exhaustively.
    """

    category: np.ndarray
    scores: np.ndarray
    is_correct: np.ndarray
    num_objects: np.ndarray  # of each category, without crowds

    @staticmethod
    def of(store: Store, results: Predictions, protocol: Protocol) -> "Matches":
        rows, pieces, first = protocol.select(store, results), [], 0
        for task in tasks_in_pieces(store, results, rows, "bbox", protocol.federated):
            own = Matches.of_task(task.detections, Outcomes.of(task))
            pieces.append((own.category + first, own.scores, own.is_correct, own.num_objects))
            first += task.num_categories
        return Matches(*map(np.concatenate, zip(*pieces, strict=True)))

    @staticmethod
    def of_task(detections: Predictions, outcomes: Outcomes) -> "Matches":
        judged = outcomes.right[0] | outcomes.wrong[0]
        return Matches(
            outcomes.category[judged],
            detections.scores[outcomes.row[judged]],
            outcomes.right[0, judged],
            np.bincount(outcomes.object_category, minlength=outcomes.num_categories),
        )

    def at(self, thresholds: np.ndarray) -> Counts:
        """Each category's counts at its own threshold."""
        kept, count = self.scores >= thresholds[self.category], len(self.num_objects)
        correct = np.bincount(self.category[kept & self.is_correct], minlength=count)
        return Counts(correct, np.bincount(self.category[kept], minlength=count), self.num_objects)

    def choose(self) -> tuple[float, np.ndarray]:
        """The pooled threshold, and each category's."""
        counts = self._at_every_candidate()
        f1 = counts.total().f1
        overall = _middle_of_best(f1)
        gain = counts.correct - f1[overall] / 2 * counts.detections
        cost = _PULL * (_LOGITS - _LOGITS[overall]) ** 2
        has_few = self.num_objects < MIN_OBJECTS
        pooled = overall
        if self.num_objects[has_few].sum() >= MIN_OBJECTS:
            pooled = int((gain[has_few].sum(0) - cost).argmax())
        chosen = np.where(has_few, pooled, (gain - cost).argmax(1))
        return round(float(_CANDIDATES[pooled]), 4), _CANDIDATES[chosen].round(4)

    def _at_every_candidate(self) -> Counts:
        """[categories, candidates], with each detection's score blurred."""
        shape = len(self.num_objects), len(_CANDIDATES)
        nearest = np.searchsorted((_CANDIDATES[1:] + _CANDIDATES[:-1]) / 2, self.scores)
        cell = np.ravel_multi_index((self.category, nearest), shape)
        reaches = 1 / (1 + np.exp((_LOGITS - _LOGITS[:, None]) / _SMOOTHING))
        correct, detections = (
            np.bincount(cell, weights, np.prod(shape)).reshape(shape) @ reaches
            for weights in (self.is_correct, None)
        )
        return Counts(correct, detections, self.num_objects[:, None])


def choose_thresholds(
    store: Store, results: Predictions, protocol: Protocol, class_names: Sequence[str]
) -> dict[str, float] | None:
    """A threshold for each of the model's classes, or None if no detection is correct."""
    matches = Matches.of(store, results, protocol)
    if not matches.is_correct.any():
        return None
    pooled, own = matches.choose()
    by_name = dict(zip((category.name for category in store.categories), own.tolist(), strict=True))
    return {name: by_name.get(name, pooled) for name in class_names}


def _middle_of_best(values: np.ndarray) -> int:
    """Where correct and wrong detections are far apart, many thresholds are as good as the best."""
    best = np.flatnonzero(values >= values.max() * (1 - 1e-4))
    return int(best[len(best) // 2])


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where `whole` is 0."""
    return part / np.where(whole > 0, whole, np.nan)
