"""Mirroring an image."""

from collections.abc import Iterator

import cv2
import numpy as np
from detectron2.config import CfgNode

from longtail.config.keys import add_check
from longtail.data.sources import Source
from longtail.data.transforms.base import TRANSFORM_REGISTRY, Context, Transform
from longtail.structures.batch import Sample

DIRECTIONS = ("horizontal", "vertical", "none")


class RandomFlip(Transform):
    """Flips half of the samples."""

    def __init__(self, direction: str) -> None:
        self.direction = direction

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.random(count) < 0.5

    def __call__(self, sample: Sample, context: Context) -> Sample:
        return flipped(sample, self.direction) if context.drawn else sample


def flipped(sample: Sample, direction: str) -> Sample:
    if direction == "none":
        return sample
    axis = DIRECTIONS.index(direction)
    extent, columns = sample.image.shape[1 - axis], slice(axis, 4, 2)
    boxes, edges = sample.boxes.copy(), [part.copy() for part in sample.edges]
    boxes[:, columns] = extent - boxes[:, columns][:, ::-1]
    for part in edges:
        part[:, columns] = extent - part[:, columns]
    return sample._replace(image=cv2.flip(sample.image, 1 - axis), boxes=boxes, edges=edges)


@TRANSFORM_REGISTRY.register()
def random_flip(cfg: CfgNode, source: Source) -> Transform:
    return RandomFlip(cfg.INPUT.RANDOM_FLIP)


@add_check
def _check_direction(cfg: CfgNode) -> Iterator[str]:
    if (direction := cfg.INPUT.RANDOM_FLIP) not in DIRECTIONS:
        yield f"INPUT.RANDOM_FLIP must be {' or '.join(map(repr, DIRECTIONS))}, not {direction!r}."
