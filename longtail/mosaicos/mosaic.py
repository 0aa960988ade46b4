"""MosaicOS's pseudo scenes: object-centric pictures stitched into a grid."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longtail.data.datasets import Dataset, object_labels
from longtail.data.images import ImageFile
from longtail.errors import UserError
from longtail.mosaicos.object_centric import ObjectCentric


def fixed_boxes(kind: str, crop: float) -> np.ndarray:
    """As fractions of a picture: all of it, and for "fixed" its centre and four corners too."""
    corners = (1 - crop) * np.array([(0.5, 0.5), (0, 0), (1, 0), (0, 1), (1, 1)])
    return np.vstack([(0, 0, 1, 1), np.hstack([corners, corners + crop])])[
        : 1 if kind == "whole" else 6
    ]


class Tile(NamedTuple):
    picture: ImageFile
    boxes: np.ndarray  # [objects, 4], as fractions of the picture's size
    classes: np.ndarray


@dataclass(frozen=True)
class FixedTiles:
    """Object-centric pictures that all have the same boxes, labelled with the picture's class."""

    pictures: ObjectCentric
    boxes: np.ndarray

    @property
    def labels(self) -> np.ndarray:
        return self.pictures.labels

    def __getitem__(self, index: int) -> Tile:
        picture = ImageFile.open(os.fsdecode(self.pictures.paths[index]))
        return Tile(picture, self.boxes, np.full(len(self.boxes), self.labels[index]))


class LabelledTiles:
    """The pictures of an annotation file, such as pseudo-labels, that have objects."""

    def __init__(self, dataset: Dataset, names: Sequence[str]) -> None:
        self.dataset, self._classes = dataset, object_labels([dataset], names)
        usable = np.flatnonzero(self._classes >= 0)
        if not len(usable):
            raise UserError(f"{dataset.name} has no boxes of the training data's classes.")
        self._images, first = np.unique(dataset.store.object_images[usable], return_index=True)
        self.labels = self._classes[usable[first]]
        """Each picture's class, taken to be that of its first object."""

    def __getitem__(self, index: int) -> Tile:
        image = self._images[index]
        objects, boxes = self.dataset.store.labelled(image, self._classes)
        fractions = (boxes / np.tile(self.dataset.sizes[image, ::-1], 2)).clip(0, 1)
        return Tile(self.dataset.picture(image), fractions, self._classes[objects])


class Mosaic:
    """Tiles in rows of `columns`, none cropped, padded or stretched.

    A row's tiles get one height, and the rows get one width. The layout needs only the tiles'
    sizes, so each is resized once, straight to its place in the final picture.
    """

    def __init__(self, tiles: Sequence[Tile], columns: int) -> None:
        self.tiles = tiles
        heights, widths = np.array([tile.picture.size for tile in tiles]).T.reshape(2, -1, columns)
        aspects = widths / heights
        row_aspects = aspects.sum(1)
        width = (row_aspects * heights.min(1)).min()
        self.size = np.array([(width / row_aspects).sum(), width])
        """The height and width at which no tile is enlarged."""
        self._xs = np.pad(aspects.cumsum(1) / row_aspects[:, None], ((0, 0), (1, 0)))
        self._ys = np.pad((width / row_aspects).cumsum() / self.size[0], (1, 0))

    def draw(self, height: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The picture at this size, its boxes in pixels, and their classes."""
        image = np.zeros((height, width, 3), np.uint8)
        xs, ys = np.rint(self._xs * width).astype(int), np.rint(self._ys * height).astype(int)
        boxes = []
        for tile, (row, column) in zip(self.tiles, np.ndindex(xs[:, 1:].shape), strict=True):
            (x1, x2), (y1, y2) = xs[row, column : column + 2], ys[row : row + 2]
            if x2 > x1 and y2 > y1:
                image[y1:y2, x1:x2] = tile.picture.pixels((int(y2 - y1), int(x2 - x1)))
            boxes.append(tile.boxes * np.tile([x2 - x1, y2 - y1], 2) + [x1, y1, x1, y1])
        return image, np.concatenate(boxes), np.concatenate([tile.classes for tile in self.tiles])
