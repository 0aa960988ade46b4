"""Samplers, which decide how often each training image is drawn in an epoch."""

import logging
from collections.abc import Iterator

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils.registry import Registry

from longtail.config.keys import add_check
from longtail.data.selection import distinct_pairs
from longtail.data.sources import Scenes
from longtail.registry import find

logger = logging.getLogger(__name__)

SAMPLER_REGISTRY = Registry("SAMPLER")
"""`Sampler` classes, by the name in DATALOADER.SAMPLER_TRAIN."""

# LVIS's threshold of 0.001 repeats the classes that are in under 100 of its 100,000 images.
AUTO_REPEAT_IMAGES = 100


class Sampler:
    """Draws scene i `factors[i]` times an epoch on average.

    A subclass sets `factors`, or overrides `epoch` to choose the scenes itself.
    """

    def __init__(self, cfg: CfgNode, scenes: Scenes) -> None:
        self.factors = np.ones(len(scenes))

    def epoch(self, number: int, rng: np.random.Generator) -> np.ndarray:
        """The scenes of an epoch, with repeats. The caller shuffles them.

        The result may depend only on the arguments, since every worker asks for it separately.
        """
        copies = (self.factors + rng.random(len(self.factors))).astype(np.int64)
        return np.repeat(np.arange(len(copies)), copies)


def build_sampler(cfg: CfgNode, scenes: Scenes) -> Sampler:
    key = "DATALOADER.SAMPLER_TRAIN"
    return find(SAMPLER_REGISTRY, cfg.DATALOADER.SAMPLER_TRAIN, key)(cfg, scenes)


@SAMPLER_REGISTRY.register()
class TrainingSampler(Sampler):
    """Each image once an epoch."""


@SAMPLER_REGISTRY.register()
class RepeatFactorTrainingSampler(Sampler):
    """Repeats the images of rare classes (Gupta et al., 2019)."""

    def __init__(self, cfg: CfgNode, scenes: Scenes) -> None:
        setting = cfg.DATALOADER.REPEAT_THRESHOLD
        threshold = AUTO_REPEAT_IMAGES / len(scenes) if setting == "auto" else setting
        self.factors = repeat_factors(*scenes.objects(), len(scenes), threshold)
        if self.factors.max() == 1 and setting != "auto":
            logger.warning(
                f"DATALOADER.REPEAT_THRESHOLD {threshold} repeats none of these "
                f"{len(scenes):,} images. The value auto suits any number of them."
            )


@SAMPLER_REGISTRY.register()
class ClassFirst(Sampler):
    """Draws a class uniformly, and then one of its images."""

    def __init__(self, cfg: CfgNode, scenes: Scenes) -> None:
        self.factors = class_first_factors(*scenes.objects(), len(scenes))


@SAMPLER_REGISTRY.register()
class RareObjects(Sampler):
    """Favours images with many objects and with rare ones, more gently than repeat factors do."""

    def __init__(self, cfg: CfgNode, scenes: Scenes) -> None:
        images, labels = scenes.objects()
        rarities = np.bincount(labels)[labels] ** -0.5
        weights = np.sqrt(np.bincount(images, rarities, len(scenes)).clip(rarities.min()))
        self.factors = weights / weights.mean()


@add_check
def _check_repeat_factors(cfg: CfgNode) -> Iterator[str]:
    threshold = cfg.DATALOADER.REPEAT_THRESHOLD
    if threshold != "auto" and threshold < 0:
        yield f"DATALOADER.REPEAT_THRESHOLD must be 0 or more, not {threshold}."
    if not cfg.DATALOADER.REPEAT_SQRT:
        yield "DATALOADER.REPEAT_SQRT must be True, not False."


def repeat_factors(
    images: np.ndarray, classes: np.ndarray, num_images: int, threshold: float
) -> np.ndarray:
    """Repeat-factor sampling, from each object's image and class.

    A class in a fraction f of the images asks for √(threshold / f) copies, and an image gets the
    largest number that any of its classes asks for, or one.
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
