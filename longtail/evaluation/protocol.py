"""Which detections count, under LVIS's rules and under COCO's."""

from dataclasses import dataclass, field

import numpy as np

from longtail.data.store import Store, owners, ranks
from longtail.structures.predictions import Predictions

# AP-fixed's and AP-pool's limits (Dave et al., 2021), in place of a cap for each image.
DETECTIONS_A_CLASS = 10_000
MIN_UNCAPPED_SCORE = 1e-7


@dataclass(frozen=True)
class Protocol:
    federated: bool
    cap: int
    kept: int | None = field(default=None, compare=False)
    """The most detections that the detector keeps in an image, if that is known."""

    @classmethod
    def of(cls, store: Store, cap: int | None = None) -> "Protocol":
        """LVIS's if the images list the classes they were checked for, or else COCO's.

        COCO's cap is raised where it would leave objects of a crowded image with no detection.
        """
        if store.is_federated:
            return cls(True, cap or 300)
        pairs = pair_keys(store, store.object_images, store.category)
        most = int(np.unique(pairs, return_counts=True)[1].max(initial=0))
        return cls(False, cap or (2 * most if most > 100 else 100))

    @classmethod
    def allowing(cls, store: Store, detections: int) -> "Protocol":
        """For a detector that keeps so many detections an image. All of them count."""
        usual = cls.of(store)
        return cls(usual.federated, max(usual.cap, detections), detections)

    def __str__(self) -> str:
        if self.federated:
            return f"LVIS protocol (federated labels, {self.kept or self.cap} detections an image)"
        if self.kept:
            return f"COCO protocol (exhaustive labels, {self.kept} detections an image)"
        return f"COCO protocol (exhaustive labels, {self.cap} detections an image and class)"

    def select(self, store: Store, results: Predictions) -> np.ndarray:
        """The rows of `results` within the cap that can change the score."""
        pairs = pair_keys(store, results.image, results.category)
        within_cap = best_of_each(
            results.image if self.federated else pairs, results.scores, self.cap
        )
        return np.flatnonzero(within_cap & self.is_checked(store, results))

    def select_by_class(self, store: Store, results: Predictions) -> np.ndarray:
        """The same for AP-fixed and AP-pool."""
        best = best_of_each(results.category, results.scores, DETECTIONS_A_CLASS)
        return np.flatnonzero(best & self.is_checked(store, results))

    def checked_in(self, store: Store, image: int) -> np.ndarray:
        """The categories that were looked for in an image."""
        if not self.federated:
            return np.arange(len(store.categories))
        absent = store.negatives[slice(*store.negative_starts[image : image + 2])]
        return np.concatenate([store.category[store.objects(image)], absent])

    def is_checked(self, store: Store, results: Predictions) -> np.ndarray:
        """Whether each detection's class was looked for in its image."""
        checked = np.ones(len(results), bool)
        if self.federated:
            present = pair_keys(store, store.object_images, store.category)
            absent = pair_keys(store, owners(store.negative_starts), store.negatives)
            known = np.sort(np.concatenate([present, absent, [-1]]))
            pairs = pair_keys(store, results.image, results.category)
            checked &= known[np.searchsorted(known, pairs, "right") - 1] == pairs
        return checked


class ClassFloors:
    """The score that a detection needs to be among its class's best, as detections come in."""

    def __init__(self, num_classes: int) -> None:
        self._best = np.full((num_classes, DETECTIONS_A_CLASS), MIN_UNCAPPED_SCORE, np.float32)
        self._new: list[tuple[np.ndarray, np.ndarray]] = []
        self.floors = self._best[:, 0].copy()

    def add(self, classes: np.ndarray, scores: np.ndarray) -> None:
        self._new.append((classes, scores))
        if sum(len(part) for part, _ in self._new) > self._best.size // 20:
            self.scores()

    def scores(self) -> np.ndarray:
        """Each class's best so far, in no order."""
        if self._new:
            classes, scores = map(np.concatenate, zip(*self._new, strict=True))
            order = np.argsort(classes)
            rank = ranks(classes[order])
            new = np.zeros((len(self._best), rank.max(initial=0) + 1), np.float32)
            new[classes[order], rank], self._new = scores[order], []
            self.merge(new)
        return self._best

    def merge(self, scores: np.ndarray) -> None:
        """Takes in more `scores` [classes, any number]."""
        every = np.partition(np.hstack([self._best, scores]), scores.shape[1], axis=1)
        self._best = every[:, scores.shape[1] :]
        self.floors = self._best[:, 0].copy()


def pair_keys(store: Store, images: np.ndarray, categories: np.ndarray) -> np.ndarray:
    """One number for each pair of an image and a category."""
    return images * len(store.categories) + categories


def best_of_each(groups: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """Which rows are among the `count` best of their group. The earlier of equals is better."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    keep = sizes[group] <= count
    rows = np.flatnonzero(~keep)
    rows = rows[np.lexsort((-scores[rows], group[rows]))]
    keep[rows[ranks(group[rows]) < count]] = True
    return keep
