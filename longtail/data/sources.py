"""What training draws its samples from."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from longtail.data.datasets import Dataset
from longtail.data.mapper import SceneFile, as_size
from longtail.data.store import starts
from longtail.structures.batch import Sample

SizeRule = Callable[[np.ndarray], np.ndarray]
"""From an image's own height and width to those at which it is wanted."""


class Source(Protocol):
    """Makes a sample from an entry: the index of one of its images, or a row of such indices."""

    def __len__(self) -> int:
        """The number of images."""

    def sizes(self, entries: np.ndarray) -> np.ndarray:
        """Their heights and widths, as far as these are known without reading the images."""

    def load(self, entry: np.ndarray, resize: SizeRule) -> Sample: ...


class Scenes:
    """The training images of some datasets, numbered from 0."""

    def __init__(
        self, datasets: Sequence[Dataset], labels: np.ndarray, *, skip_empty: bool, rgb: bool
    ) -> None:
        """`labels` has the class of every object of the datasets, or -1 to leave it out."""
        self.datasets, self.rgb = datasets, rgb
        self.with_masks = True
        """Whether samples come with their outlines."""
        self._starts = starts(map(len, datasets))
        self._labels = np.split(labels, starts(len(data.store.category) for data in datasets)[1:-1])
        self._sizes = np.concatenate([data.sizes for data in datasets])
        self.images = np.unique(self._objects()[0]) if skip_empty else np.arange(self._starts[-1])
        """Each scene's index among all the images of the datasets."""

    def _objects(self) -> tuple[np.ndarray, np.ndarray]:
        offsets = zip(self.datasets, self._starts, strict=False)
        images = np.concatenate([data.store.object_images + start for data, start in offsets])
        labels = np.concatenate(self._labels)
        return images[labels >= 0], labels[labels >= 0]

    def objects(self) -> tuple[np.ndarray, np.ndarray]:
        """Each training object's scene, and its class."""
        images, labels = self._objects()
        return np.searchsorted(self.images, images), labels

    def __len__(self) -> int:
        return len(self.images)

    def sizes(self, entries: np.ndarray) -> np.ndarray:
        return self._sizes[self.images[entries]]

    def load(self, entry: np.ndarray, resize: SizeRule) -> Sample:
        return self.open(int(entry), resize).sample(self.with_masks)

    def open(self, scene: int, resize: SizeRule) -> SceneFile:
        image = self.images[scene]
        part = int(np.searchsorted(self._starts, image, "right")) - 1
        dataset, labels = self.datasets[part], self._labels[part]
        size = as_size(resize(self._sizes[image]))
        return SceneFile(dataset, labels, image - self._starts[part], size, self.rgb)
