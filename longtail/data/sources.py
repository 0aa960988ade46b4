"""The two things that training draws from: scenes, and mosaics."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from longtail.data.datasets import Dataset
from longtail.data.mapper import Mapper
from longtail.data.store import starts
from longtail.mosaicos.mosaic import Tile
from longtail.structures.batch import Sample


class Source(Protocol):
    """A sample is made from an entry: a row of indices of the source's pictures."""

    def __len__(self) -> int:
        """The number of pictures."""

    def epoch(self, rng: np.random.Generator) -> np.ndarray:
        """One pass over the pictures, as entries in any order."""

    def sizes(self, entries: np.ndarray) -> np.ndarray:
        """Their heights and widths, as far as these are known without reading pictures."""

    def load(self, entry: np.ndarray, side: int, rng: np.random.Generator) -> Sample: ...


class Scenes:
    """The images of some datasets, drawn at the rates in `factors`."""

    def __init__(
        self, datasets: Sequence[Dataset], labels: np.ndarray, mapper: Mapper, skip_empty: bool
    ) -> None:
        """`labels` has the class of every object of the datasets, or -1 to leave it out."""
        self.datasets, self.mapper = datasets, mapper
        self._starts = starts(map(len, datasets))
        self._labels = np.split(labels, starts(len(data.store.category) for data in datasets)[1:-1])
        self._sizes = np.concatenate([data.sizes for data in datasets])
        self.images = np.unique(self._objects()[0]) if skip_empty else np.arange(self._starts[-1])
        self.factors = np.ones(len(self.images))

    def _objects(self) -> tuple[np.ndarray, np.ndarray]:
        offsets = zip(self.datasets, self._starts, strict=False)
        images = np.concatenate([data.store.object_images + start for data, start in offsets])
        labels = np.concatenate(self._labels)
        return images[labels >= 0], labels[labels >= 0]

    def objects(self) -> tuple[np.ndarray, np.ndarray]:
        """Each training object's place in `images`, and its class."""
        images, labels = self._objects()
        return np.searchsorted(self.images, images), labels

    def __len__(self) -> int:
        return len(self.images)

    def epoch(self, rng: np.random.Generator) -> np.ndarray:
        copies = (self.factors + rng.random(len(self))).astype(np.int64)
        return np.repeat(np.arange(len(self)), copies)[:, None]

    def sizes(self, entries: np.ndarray) -> np.ndarray:
        return self._sizes[self.images[entries[:, 0]]]

    def load(self, entry: np.ndarray, side: int, rng: np.random.Generator) -> Sample:
        return self.scene(entry[0], side)

    def scene(self, place: int, side: int, zoom: float = 1) -> Sample:
        image = self.images[place]
        part = int(np.searchsorted(self._starts, image, "right")) - 1
        dataset, labels = self.datasets[part], self._labels[part]
        return self.mapper.scene(dataset, labels, side, image - self._starts[part], zoom)


class Tiles(Protocol):
    @property
    def labels(self) -> np.ndarray:
        """Each picture's class."""

    def __getitem__(self, index: int) -> Tile: ...


class Mosaics:
    """Grids of object-centric pictures. An epoch uses each picture once, and a few to fill up."""

    def __init__(
        self,
        tiles: Tiles,
        grid: tuple[int, int],
        same_class: bool,
        mapper: Mapper,
        localizes: bool = True,
    ) -> None:
        self.localizes = localizes
        self.tiles, self.grid, self.same_class, self.mapper = tiles, grid, same_class, mapper

    def __len__(self) -> int:
        return len(self.tiles.labels)

    def epoch(self, rng: np.random.Generator) -> np.ndarray:
        count, order = self.grid[0] * self.grid[1], rng.permutation(len(self))
        pools = [order]
        if self.same_class:
            order = order[np.argsort(self.tiles.labels[order], kind="stable")]
            pools = np.split(order, np.flatnonzero(np.diff(self.tiles.labels[order])) + 1)
        return np.concatenate([np.resize(pool, (-(-len(pool) // count), count)) for pool in pools])

    def sizes(self, entries: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.grid, (len(entries), 2))

    def load(self, entry: np.ndarray, side: int, rng: np.random.Generator) -> Sample:
        sample = self.mapper.mosaic([self.tiles[index] for index in entry], self.grid[1], side)
        return sample._replace(localizes=self.localizes)
