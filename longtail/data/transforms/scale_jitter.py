"""Large-scale jitter (Ghiasi et al., 2021): a resize over a wide range, and a crop to a square."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from detectron2.config import CfgNode

from longtail.config.keys import add_check, add_keys
from longtail.data.sources import Source
from longtail.data.transforms.base import TRANSFORM_REGISTRY, Transform
from longtail.data.transforms.crop import FixedSizeCrop
from longtail.data.transforms.resize import Resize

add_keys({"INPUT.SCALE_JITTER": {"ENABLED": False, "RANGE": (0.1, 2.0), "SIZE": 1024}})


class ResizeScale(Resize):
    """Scales the long side to `side` times a factor that is drawn uniformly from `scales`."""

    def __init__(self, scales: Sequence[float], side: int) -> None:
        self.scales, self.side = scales, side

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(self.scales[0], self.scales[1], count)

    def output_size(self, sizes: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        scale = self.side * drawn[..., None] / sizes.max(-1, keepdims=True)
        return np.rint(sizes * scale).astype(np.int64).clip(1)


@TRANSFORM_REGISTRY.register()
def scale_jitter(cfg: CfgNode, source: Source) -> list[Transform] | None:
    jitter = cfg.INPUT.SCALE_JITTER
    if not jitter.ENABLED:
        return None
    square = jitter.SIZE, jitter.SIZE
    return [ResizeScale(jitter.RANGE, jitter.SIZE), FixedSizeCrop(square, cfg.MODEL.MASK_ON)]


@add_check
def _check_jitter(cfg: CfgNode) -> Iterator[str]:
    scales, size = cfg.INPUT.SCALE_JITTER.RANGE, cfg.INPUT.SCALE_JITTER.SIZE
    if len(scales) != 2 or not 0 < scales[0] <= scales[1] < math.inf:
        yield f"INPUT.SCALE_JITTER.RANGE must be a minimum and a maximum above 0, not {scales}."
    if size < 1:
        yield f"INPUT.SCALE_JITTER.SIZE must be above 0, not {size}."
