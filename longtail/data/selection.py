"""Choosing among the objects of a dataset."""

import numpy as np

from longtail.data.store import ranks


def distinct_pairs(images: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each (image, class) pair once, in order, as two arrays."""
    pairs = np.sort(images.astype(np.int64) << 32 | classes)
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    return pairs >> 32, pairs & 0xFFFFFFFF


def few_shot(classes: np.ndarray, shots: int | np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Which objects to keep so that each class has at most its `shots`, drawn at random."""
    order = np.lexsort((rng.random(len(classes)), classes))
    rank = np.empty(len(classes), int)
    rank[order] = ranks(classes[order])
    return rank < (shots[classes] if isinstance(shots, np.ndarray) else shots)
