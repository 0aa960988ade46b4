"""Scaling a whole image."""

from collections.abc import Iterator, Sequence

import numpy as np
from detectron2.config import CfgNode

from longtail.config.keys import add_check
from longtail.data.images import Size, fit, resize
from longtail.data.mapper import as_size
from longtail.data.sources import Source
from longtail.data.transforms.base import TRANSFORM_REGISTRY, Context, Transform
from longtail.structures.batch import Sample


class Resize(Transform):
    """Scales an image to its `output_size`. As the first transform, it is part of decoding."""

    def __call__(self, sample: Sample, context: Context) -> Sample:
        size = self.output_size(np.array(sample.image.shape[:2]), context.drawn)
        return resized(sample, as_size(size))


class ResizeShortestEdge(Resize):
    """Scales the short side to one of `sides`, or less if the long side would exceed `max_size`."""

    def __init__(self, sides: Sequence[int], max_size: int) -> None:
        self.sides, self.max_size = sides, max_size

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(self.sides, count)

    def output_size(self, sizes: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        return fit(sizes, drawn, self.max_size)


def resized(sample: Sample, size: Size) -> Sample:
    scale = np.tile(np.divide(size, sample.image.shape[:2])[::-1], 2)
    edge_scale = np.append(scale, 1).astype(np.float32)
    edges = [part * edge_scale for part in sample.edges]
    return sample._replace(
        image=resize(sample.image, size), boxes=sample.boxes * scale, edges=edges
    )


@TRANSFORM_REGISTRY.register()
def resize_shortest_edge(cfg: CfgNode, source: Source) -> Transform | None:
    if cfg.INPUT.SCALE_JITTER.ENABLED:
        return None
    sides = cfg.INPUT.MIN_SIZE_TRAIN
    if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range":
        sides = range(min(sides), max(sides) + 1)
    return ResizeShortestEdge(sides, cfg.INPUT.MAX_SIZE_TRAIN)


@add_check
def _check_sides(cfg: CfgNode) -> Iterator[str]:
    sides, sampling = cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING
    if not sides or min(sides) < 0:
        yield f"INPUT.MIN_SIZE_TRAIN must be one or more sizes, not {sides!r}."
    if sampling not in ("choice", "range"):
        yield f"INPUT.MIN_SIZE_TRAIN_SAMPLING must be 'choice' or 'range', not {sampling!r}."
    if sampling == "range" and len(sides) != 2:
        yield "INPUT.MIN_SIZE_TRAIN must be two sizes when MIN_SIZE_TRAIN_SAMPLING is range."
