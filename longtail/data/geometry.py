"""Cropping, resizing and joining samples, with their objects."""

import numpy as np

from longtail.batch import Sample
from longtail.data.images import resize

LEAST_VISIBLE = 0.25
"""A crop drops an object when less than this share of its box is left."""


def crop(sample: Sample, corner: np.ndarray, size: np.ndarray) -> Sample:
    """The window of `size` from `corner` on. Here these are always as y, x."""
    (top, left), (bottom, right) = corner, corner + size
    sample = moved(sample, -corner)
    visible = sample.boxes.clip(0, np.tile(size[::-1], 2))
    keep = areas(visible) >= LEAST_VISIBLE * areas(sample.boxes)
    return sample._replace(image=sample.image[top:bottom, left:right], boxes=visible).only(keep)


def random_crop(sample: Sample, most: np.ndarray, rng: np.random.Generator) -> Sample:
    size = np.minimum(sample.image.shape[:2], most)
    return crop(sample, rng.integers(sample.image.shape[:2] - size + 1), size)


def scaled(sample: Sample, factor: float) -> Sample:
    before = np.array(sample.image.shape[:2])
    size = np.rint(before * factor).astype(int).clip(1)
    scale = np.tile((size / before)[::-1], 2)
    edges = [part * np.append(scale, 1).astype(np.float32) for part in sample.edges]
    image = resize(sample.image, tuple(size.tolist()))
    return sample._replace(image=image, boxes=sample.boxes * scale, edges=edges)


def shrunk(sample: Sample, most: np.ndarray) -> Sample:
    return scaled(sample, (most / sample.image.shape[:2]).min(initial=1))


def moved(sample: Sample, by: np.ndarray) -> Sample:
    """Moves the objects, and leaves the pixels."""
    y, x = by
    edges = [part + np.array([x, y, x, y, 0], np.float32) for part in sample.edges]
    return sample._replace(boxes=sample.boxes + np.array([x, y, x, y]), edges=edges)


def joined(image: np.ndarray, *samples: Sample) -> Sample:
    """`image` with the objects of all the samples."""
    boxes = np.concatenate([one.boxes for one in samples])
    classes = np.concatenate([one.classes for one in samples])
    return Sample(image, boxes, classes, [part for one in samples for part in one.edges])


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)
