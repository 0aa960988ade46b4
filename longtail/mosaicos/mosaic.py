"""MosaicOS's pseudo scene-centric images: object-centric images stitched into a grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from detectron2.config import CfgNode

from longtail.data.mapper import as_size, has_area, in_channel_order
from longtail.data.sources import SizeRule
from longtail.mosaicos.tiles import Tile, Tiles
from longtail.structures.batch import Sample


class Mosaic:
    """Tiles in rows of `columns`, none cropped, padded or stretched.

    A row's tiles get one height, and the rows get one width. The layout needs only the tiles'
    sizes, so each is resized once, straight to its place in the final image.
    """

    def __init__(self, tiles: Sequence[Tile], columns: int) -> None:
        self.tiles = tiles
        heights, widths = np.array([tile.image.size for tile in tiles]).T.reshape(2, -1, columns)
        aspects = widths / heights
        row_aspects = aspects.sum(1)
        width = (row_aspects * heights.min(1)).min()
        self.size = np.array([(width / row_aspects).sum(), width])
        """The height and width at which no tile is enlarged."""
        self._xs = np.pad(aspects.cumsum(1) / row_aspects[:, None], ((0, 0), (1, 0)))
        self._ys = np.pad((width / row_aspects).cumsum() / self.size[0], (1, 0))

    def draw(self, height: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The image at this size, its boxes in pixels, and their classes."""
        image = np.zeros((height, width, 3), np.uint8)
        xs, ys = np.rint(self._xs * width).astype(int), np.rint(self._ys * height).astype(int)
        boxes = []
        for tile, (row, column) in zip(self.tiles, np.ndindex(xs[:, 1:].shape), strict=True):
            (x1, x2), (y1, y2) = xs[row, column : column + 2], ys[row : row + 2]
            if x2 > x1 and y2 > y1:
                image[y1:y2, x1:x2] = tile.image.pixels((int(y2 - y1), int(x2 - x1)))
            boxes.append(tile.boxes * np.tile([x2 - x1, y2 - y1], 2) + [x1, y1, x1, y1])
        return image, np.concatenate(boxes), np.concatenate([tile.classes for tile in self.tiles])


@dataclass(frozen=True)
class Mosaics:
    """A source of training samples, whose entries are rows of indices of `tiles`."""

    tiles: Tiles
    grid: tuple[int, int]
    same_class: bool
    rgb: bool = False
    localizes: bool = True

    @staticmethod
    def from_config(cfg: CfgNode, tiles: Tiles) -> "Mosaics":
        mosaic, rgb = cfg.INPUT.MOSAIC, cfg.INPUT.FORMAT == "RGB"
        return Mosaics(tiles, mosaic.GRID, mosaic.SAME_CLASS, rgb, mosaic.TEACH == "all")

    def __len__(self) -> int:
        return len(self.tiles.labels)

    def epoch(self, number: int, rng: np.random.Generator) -> np.ndarray:
        """Uses each tile once, and a few again to complete the last mosaic."""
        count, order = self.grid[0] * self.grid[1], rng.permutation(len(self))
        pools = [order]
        if self.same_class:
            order = order[np.argsort(self.tiles.labels[order], kind="stable")]
            pools = np.split(order, np.flatnonzero(np.diff(self.tiles.labels[order])) + 1)
        return np.concatenate([np.resize(pool, (-(-len(pool) // count), count)) for pool in pools])

    def sizes(self, entries: np.ndarray) -> np.ndarray:
        """Only the rough aspect ratio is known before the tiles are read."""
        return np.broadcast_to(self.grid, (len(entries), 2))

    def load(self, entry: np.ndarray, resize: SizeRule) -> Sample:
        mosaic = Mosaic([self.tiles[index] for index in entry], self.grid[1])
        pixels, boxes, classes = mosaic.draw(*as_size(resize(mosaic.size)))
        pixels = in_channel_order(pixels, self.rgb)
        sample = Sample(pixels, boxes, classes, is_pseudo=True, localizes=self.localizes)
        return sample.only(has_area(boxes))
