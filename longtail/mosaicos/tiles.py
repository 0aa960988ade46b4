"""The tiles of mosaics: object-centric images, with fixed boxes or with pseudo-labels."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from longtail.data.datasets import Dataset, load_dataset, object_labels
from longtail.data.images import ImageFile
from longtail.data.object_centric import ObjectCentric
from longtail.errors import UserError
from longtail.names import BOX_SOURCES


def fixed_boxes(kind: str, crop: float) -> np.ndarray:
    """Boxes as fractions of an image: all of it, and for "fixed" also its centre and corners."""
    corners = (1 - crop) * np.array([(0.5, 0.5), (0, 0), (1, 0), (0, 1), (1, 1)])
    boxes = np.vstack([(0, 0, 1, 1), np.hstack([corners, corners + crop])])
    return boxes[:1] if kind == "whole" else boxes


class Tile(NamedTuple):
    image: ImageFile
    boxes: np.ndarray  # [objects, 4], as fractions of the image's size
    classes: np.ndarray


class Tiles(Protocol):
    @property
    def labels(self) -> np.ndarray:
        """Each image's class."""

    def __getitem__(self, index: int) -> Tile: ...


@dataclass(frozen=True)
class FixedTiles:
    """Object-centric images that all have the same boxes, labelled with the image's class."""

    images: ObjectCentric
    boxes: np.ndarray

    @property
    def labels(self) -> np.ndarray:
        return self.images.labels

    def __getitem__(self, index: int) -> Tile:
        image = ImageFile.open(os.fsdecode(self.images.paths[index]))
        return Tile(image, self.boxes, np.full(len(self.boxes), self.labels[index]))


class LabelledTiles:
    """The images of an annotation file, such as pseudo-labels, that have objects."""

    def __init__(self, dataset: Dataset, names: Sequence[str]) -> None:
        self.dataset, self._classes = dataset, object_labels([dataset], names)
        usable = np.flatnonzero(self._classes >= 0)
        if not len(usable):
            raise UserError(f"{dataset.name} has no boxes of the training data's classes.")
        self._images, first = np.unique(dataset.store.object_images[usable], return_index=True)
        self.labels = self._classes[usable[first]]
        """Each image's class, taken to be that of its first object."""

    def __getitem__(self, index: int) -> Tile:
        image = self._images[index]
        objects, boxes = self.dataset.store.labelled(image, self._classes)
        fractions = (boxes / np.tile(self.dataset.sizes[image, ::-1], 2)).clip(0, 1)
        return Tile(self.dataset.open(image), fractions, self._classes[objects])


def choose_tiles(
    boxes: str,
    crop: float,
    names: Sequence[str],
    find_images: Callable[[], ObjectCentric],
    open_dataset: Callable[[str], Dataset] = load_dataset,
) -> Tiles:
    """The tiles for values of INPUT.MOSAIC.BOXES and CROP, labelled with their place in `names`.

    A pseudo-label method has no boxes until its stage has written them to a file, so for the
    checks at start-up its name gives fixed boxes.
    """
    if boxes in BOX_SOURCES:
        return FixedTiles(find_images(), fixed_boxes(boxes, crop))
    return LabelledTiles(open_dataset(boxes), names)
