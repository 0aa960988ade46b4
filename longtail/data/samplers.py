"""Which objects training uses, and how often each image is drawn in an epoch."""

import numpy as np

from longtail.data.selection import distinct_pairs

# LVIS's threshold of 0.001 repeats the classes that are in under 100 of its 100,000 images.
AUTO_REPEAT_IMAGES = 100


def repeat_factors(
    images: np.ndarray, classes: np.ndarray, num_images: int, threshold: float
) -> np.ndarray:
    """Repeat-factor sampling, from each object's image and class.

    A class in a share f of the images asks for √(threshold / f) copies, and an image gets the
    most that any of its classes asks for, or one.
    """
    images, classes = distinct_pairs(images, classes)
    wanted = np.sqrt(threshold * num_images / np.bincount(classes).clip(1))
    factors = np.ones(num_images)
    np.maximum.at(factors, images, wanted[classes])
    return factors


def class_first_factors(images: np.ndarray, classes: np.ndarray, num_images: int) -> np.ndarray:
    """The rates of drawing a class uniformly, and then one of its images."""
    images, classes = distinct_pairs(images, classes)
    weights = np.bincount(images, 1 / np.bincount(classes)[classes], num_images)
    return weights * num_images / weights.sum()
