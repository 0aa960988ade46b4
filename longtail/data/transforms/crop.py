"""Cutting a window out of an image."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from detectron2.config import CfgNode

from longtail.config.keys import add_check
from longtail.data.images import Size
from longtail.data.mapper import as_size, has_area
from longtail.data.outlines import clip_outline, outline_box
from longtail.data.sources import Source
from longtail.data.transforms.base import TRANSFORM_REGISTRY, Context, Transform
from longtail.structures.batch import Sample

CROP_TYPES = ("relative", "relative_range", "absolute", "absolute_range")
PAD_VALUE = 128


class RandomCrop(Transform):
    """detectron2's crop. `kind` and `size` mean what INPUT.CROP.TYPE and SIZE do."""

    def __init__(self, kind: str, size: Sequence[float], needs_masks: bool = False) -> None:
        self.kind, self.size, self.needs_masks = kind, np.array(size), needs_masks

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.random((count, 2))

    def output_size(self, sizes: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        if self.kind == "relative":
            wanted = sizes * self.size + 0.5
        elif self.kind == "relative_range":
            wanted = sizes * (self.size + drawn * (1 - self.size)) + 0.5
        elif self.kind == "absolute":
            wanted = np.minimum(sizes, self.size)
        else:
            low, high = np.minimum(sizes, self.size[0]), np.minimum(sizes, self.size[1])
            wanted = low + drawn * (high - low + 1)
        return wanted.astype(np.int64).clip(1)

    def __call__(self, sample: Sample, context: Context) -> Sample:
        size = self.output_size(np.array(sample.image.shape[:2]), context.drawn)
        return _cropped_anywhere(sample, as_size(size), context.rng)


class FixedSizeCrop(Transform):
    """Crops at a random place, and pads at the bottom and right with gray, to exactly `size`."""

    def __init__(self, size: Size, needs_masks: bool = False) -> None:
        self.size, self.needs_masks = size, needs_masks

    def output_size(self, sizes: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.size, sizes.shape)

    def __call__(self, sample: Sample, context: Context) -> Sample:
        size = np.minimum(self.size, sample.image.shape[:2])
        sample = _cropped_anywhere(sample, as_size(size), context.rng)
        bottom, right = as_size(self.size - size)
        gray = (PAD_VALUE,) * 3
        image = cv2.copyMakeBorder(
            sample.image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=gray
        )
        return sample._replace(image=image)


def _cropped_anywhere(sample: Sample, size: Size, rng: np.random.Generator) -> Sample:
    top, left = rng.integers(np.subtract(sample.image.shape[:2], size) + 1).tolist()
    return cropped(sample, left, top, left + size[1], top + size[0])


def cropped(sample: Sample, left: int, top: int, right: int, bottom: int) -> Sample:
    """A window of the image, with the parts of the objects that it shows."""
    return clipped(moved(sample, -left, -top)._replace(image=sample.image[top:bottom, left:right]))


def moved(sample: Sample, x: int, y: int) -> Sample:
    """Moves the objects, and not the pixels."""
    shift = np.array([x, y, x, y, 0], np.float32)
    edges = [part + shift for part in sample.edges]
    return sample._replace(boxes=sample.boxes + shift[:4], edges=edges)


def clipped(sample: Sample) -> Sample:
    """Cuts the objects at the image's borders, and drops those of which nothing is left.

    An object with a mask gets the tight box of what is left of it, as in detectron2.
    """
    height, width = sample.image.shape[:2]
    boxes = sample.boxes.clip(0, [width, height] * 2)
    edges = [clip_outline(part, height, width) for part in sample.edges]
    for index, (whole, rest) in enumerate(zip(sample.edges, edges, strict=True)):
        if len(whole):
            boxes[index] = outline_box(rest) if len(rest) else 0
    return sample._replace(boxes=boxes, edges=edges).only(has_area(boxes))


@TRANSFORM_REGISTRY.register()
def random_crop(cfg: CfgNode, source: Source) -> Transform | None:
    crop = cfg.INPUT.CROP
    return RandomCrop(crop.TYPE, crop.SIZE, cfg.MODEL.MASK_ON) if crop.ENABLED else None


@add_check
def _check_crop(cfg: CfgNode) -> Iterator[str]:
    kind, size = cfg.INPUT.CROP.TYPE, cfg.INPUT.CROP.SIZE
    if not cfg.INPUT.CROP.ENABLED:
        return
    if kind not in CROP_TYPES:
        yield f"INPUT.CROP.TYPE must be {' or '.join(map(repr, CROP_TYPES))}, not {kind!r}."
    elif kind.startswith("relative"):
        if len(size) != 2 or not all(0 < part <= 1 for part in size):
            yield f"INPUT.CROP.SIZE must be two fractions from 0 to 1 for TYPE {kind}, not {size}."
    elif len(size) != 2 or not all(part >= 1 and part % 1 == 0 for part in size):
        yield f"INPUT.CROP.SIZE must be two numbers of pixels for TYPE {kind}, not {size}."
    elif kind == "absolute_range" and size[0] > size[1]:
        yield f"INPUT.CROP.SIZE must be a minimum and a maximum for TYPE {kind}, not {size}."
