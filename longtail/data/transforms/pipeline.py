"""The transforms of a stage, in order."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T

from longtail.config.keys import add_keys
from longtail.data.sources import SizeRule, Source
from longtail.data.transforms.base import TRANSFORM_REGISTRY, Context, Transform
from longtail.data.transforms.resize import Resize
from longtail.data.transforms.stock import StockAugmentation
from longtail.errors import UserError
from longtail.registry import find
from longtail.structures.batch import Sample

add_keys({"INPUT.TRANSFORMS": ()})

STANDARD = ("random_crop", "resize_shortest_edge", "scale_jitter", "copy_paste", "random_flip")
"""Their own keys turn these on. They run first, unless INPUT.TRANSFORMS gives them a place."""


class Pipeline:
    def __init__(self, transforms: Sequence[Transform]) -> None:
        self.transforms = transforms
        self.needs_masks = any(transform.needs_masks for transform in transforms)

    def draw(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        return [transform.draw(count, rng) for transform in self.transforms]

    def output_sizes(self, sizes: np.ndarray, draws: Sequence[np.ndarray]) -> np.ndarray:
        for transform, drawn in zip(self.transforms, draws, strict=True):
            sizes = transform.output_size(sizes, drawn)
        return sizes

    def __call__(
        self, load: Callable[[SizeRule], Sample], draws: Sequence[Any], rng: np.random.Generator
    ) -> Sample:
        """Loads a sample and transforms it. `draws` has its row of each transform's draw."""
        steps = list(zip(self.transforms, draws, strict=True))
        resize: SizeRule = np.asarray
        if steps and isinstance(steps[0][0], Resize):
            first, drawn = steps.pop(0)
            resize = partial(_size_after, first, drawn)
        sample = load(resize)
        for transform, drawn in steps:
            if isinstance(transform, Resize):
                resize = partial(_size_after, transform, drawn)
            declared = transform.output_size(np.array(sample.image.shape[:2]), drawn)
            sample = transform(sample, Context(rng, drawn, resize))
            _check_result(transform, sample, declared)
        return sample


def _size_after(transform: Transform, drawn: Any, size: np.ndarray) -> np.ndarray:
    return transform.output_size(size, drawn)


def _check_result(transform: Transform, sample: Sample, declared: np.ndarray) -> None:
    """Refuses, by the transform's name, what would otherwise fail far away or train wrongly."""
    image, culprit = sample.image, getattr(transform, "augmentation", transform)
    name = f"The transform {type(culprit).__name__} (INPUT.TRANSFORMS)"
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise UserError(
            f"{name} must give a uint8 image of three channels, not {image.dtype} {image.shape}."
        )
    may_differ = isinstance(transform, StockAugmentation) and not transform.size
    if not may_differ and image.shape[:2] != tuple(declared):
        raise UserError(
            f"{name} gave an image of height and width {image.shape[:2]}, but its output_size "
            f"is {tuple(declared.tolist())}. A transform that changes the size must declare it."
        )
    if len(sample.classes) != len(sample.boxes) or len(sample.edges) not in (0, len(sample.boxes)):
        raise UserError(
            f"{name} left different numbers of boxes, classes and outlines. "
            "Sample.only removes an object from all three."
        )


def build_pipeline(cfg: CfgNode, source: Source) -> Pipeline:
    listed = cfg.INPUT.TRANSFORMS
    names = [*(name for name in STANDARD if name not in listed), *listed]
    return Pipeline([transform for name in names for transform in _build(name, cfg, source)])


def _build(name: str, cfg: CfgNode, source: Source) -> Iterator[Transform]:
    builder = find(TRANSFORM_REGISTRY, name, "INPUT.TRANSFORMS")
    if isinstance(builder, type) and issubclass(builder, T.Augmentation):
        raise UserError(
            f"INPUT.TRANSFORMS {name} is an Augmentation class, whose arguments are not known. "
            "Register a function of (cfg, source) that returns an instance of it."
        )
    built = builder(cfg, source)
    for part in built if isinstance(built, list | tuple) else [built]:
        if isinstance(part, Transform):
            yield part
        elif isinstance(part, T.Augmentation):
            yield StockAugmentation(part, needs_masks=cfg.MODEL.MASK_ON)
        elif part is not None:
            raise UserError(
                f"INPUT.TRANSFORMS {name} must give a Transform or a detectron2 Augmentation, "
                f"not a {type(part).__name__}."
            )
