"""Checks of a run's data that are made before it trains, so that it does not stop hours later."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from longtail.console import Progress
from longtail.data.copies import shared_images
from longtail.data.datasets import Dataset, inspect_images
from longtail.data.images import BrokenImage, SkippedImages
from longtail.errors import UserError, some
from longtail.structures.classes import Classes

logger = logging.getLogger(__name__)

SAMPLE_SIZE = 2000


def check_test_set(dataset: Dataset, classes: Classes) -> None:
    labels = dataset.labels(classes.names)
    if (labels < 0).all():
        raise UserError(f"{dataset.name} has none of the model's classes ({some(classes.names)}).")
    unknown = [
        dataset.store.categories[n].name for n in np.unique(dataset.store.category) if labels[n] < 0
    ]
    if unknown:
        logger.warning(f"{dataset.name} has classes that the model has not: {some(unknown)}.")


def check_test_images(dataset: Dataset) -> None:
    """Decodes every image, as evaluation will, so that a broken one stops the run at once."""
    progress = Progress(f"Checking the images of {dataset.name}", len(dataset))
    for result in inspect_images(dataset.paths, dataset.sizes):
        if isinstance(result, BrokenImage):
            raise result
        progress.advance()


def check_object_centric_images(paths: np.ndarray, num_images: int, max_share: float) -> None:
    """Stops the run if more are broken than a stage with `num_images` in all may skip.

    A large collection is decoded whole only if an even sample of it comes near the limit.
    """
    allowed = math.ceil(max_share * num_images)
    sample = paths[:: math.ceil(len(paths) / SAMPLE_SIZE)]
    broken = _broken(sample)
    if len(sample) < len(paths) and len(broken) / len(sample) > allowed / len(paths) / 2:
        broken = _broken(paths)
    if len(broken) > allowed:
        raise UserError(
            f"{len(broken):,} of the {len(paths):,} object-centric images are broken, which is "
            f"over DATALOADER.MAX_BROKEN_SHARE ({max_share}): {some(sorted(broken), 3)}."
        )
    SkippedImages().report(broken)


def _broken(paths: np.ndarray) -> dict[str, str]:
    progress, reasons = Progress("Checking the object-centric images", len(paths)), {}
    for result in inspect_images(paths):
        if isinstance(result, BrokenImage):
            reasons[result.path] = result.reason
        progress.advance()
    return reasons


def find_overlap(training_paths: Sequence[np.ndarray], test: Dataset) -> np.ndarray:
    """Which test images are among the training images, under any name."""
    if not training_paths:
        return np.zeros(len(test), bool)
    return shared_images(np.concatenate(training_paths), test.paths)
