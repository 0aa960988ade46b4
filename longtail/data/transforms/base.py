"""The interface of a transform, and the registry of them."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils.registry import Registry

from longtail.data.sources import SizeRule, Source
from longtail.structures.batch import Sample

TRANSFORM_REGISTRY = Registry("TRANSFORM")
"""Classes or functions, by the names in INPUT.TRANSFORMS.

Each is called with a stage's config and the source of the samples, once for the scenes and once
for any mosaics. It returns a `Transform`, a detectron2 `Augmentation`, a list of them, or None.
"""


class Context(NamedTuple):
    """What a transform is given with a sample."""

    rng: np.random.Generator  # follows from the seed, the stage and the sample's index
    drawn: Any  # this sample's row of what the transform's `draw` returned
    resize: SizeRule  # how the sample was scaled, for images that are mixed into it


class Transform(ABC):
    """Changes a training sample. It may write to the sample's arrays.

    Batches are grouped by shape before any image is read. A transform that changes the size of
    the image must therefore say how in `output_size`, and make the random choices that the size
    depends on in `draw`.
    """

    needs_masks = False
    """Whether samples must have their outlines even if no loss uses them."""

    def __init__(self, cfg: CfgNode, source: Source) -> None:  # noqa: B027
        """Reads the transform's keys, if it has any."""

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Random choices for `count` samples, with one row for each."""
        return np.zeros(count, bool)

    def output_size(self, sizes: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """The heights and widths [..., 2] that images of `sizes` [..., 2] will have."""
        return sizes

    @abstractmethod
    def __call__(self, sample: Sample, context: Context) -> Sample: ...
