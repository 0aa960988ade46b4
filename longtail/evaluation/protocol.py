"""Which detections count, under LVIS's rules and under COCO's."""

from dataclasses import dataclass

import numpy as np

from longtail.data.store import Store, owners
from longtail.evaluation.results import Results


@dataclass(frozen=True)
class Protocol:
    federated: bool
    cap: int

    @classmethod
    def of(cls, store: Store, cap: int | None = None) -> "Protocol":
        """LVIS's if the images list the classes they were checked for, or else COCO's."""
        return cls(store.is_federated, cap or (300 if store.is_federated else 100))

    def __str__(self) -> str:
        if self.federated:
            return f"LVIS protocol (federated labels, {self.cap} detections an image)"
        return f"COCO protocol (exhaustive labels, {self.cap} detections an image and class)"

    def select(self, store: Store, results: Results) -> np.ndarray:
        """The rows of `results` within the cap that can change the score."""
        pairs = pair_keys(store, results.image, results.category)
        within_cap = best_of_each(
            results.image if self.federated else pairs, results.scores, self.cap
        )
        return np.flatnonzero(within_cap & self.is_checked(store, results))

    def is_checked(self, store: Store, results: Results) -> np.ndarray:
        """Whether each detection's class was looked for in its image, and has objects at all."""
        checked = np.isin(results.category, store.category)
        if self.federated:
            present = pair_keys(store, store.object_images, store.category)
            absent = pair_keys(store, owners(store.negative_starts), store.negatives)
            known = np.sort(np.concatenate([present, absent, [-1]]))
            pairs = pair_keys(store, results.image, results.category)
            checked &= known[np.searchsorted(known, pairs, "right") - 1] == pairs
        return checked


def pair_keys(store: Store, images: np.ndarray, categories: np.ndarray) -> np.ndarray:
    """One number for each pair of an image and a category."""
    return images * len(store.categories) + categories


def best_of_each(groups: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """Which rows are among the `count` best of their group. The earlier of equals is better."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    keep = sizes[group] <= count
    rows = np.flatnonzero(~keep)
    rows = rows[np.lexsort((-scores[rows], group[rows]))]
    rank = np.arange(len(rows)) - np.searchsorted(group[rows], group[rows])
    keep[rows[rank < count]] = True
    return keep
