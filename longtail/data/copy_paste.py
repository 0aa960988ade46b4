"""Copy-paste (Ghiasi et al., 2021), with every class pasted equally often."""

from collections.abc import Sequence

import numpy as np

from longtail.batch import Sample
from longtail.data.datasets import Dataset
from longtail.data.geometry import areas, crop, joined, moved, scaled
from longtail.data.images import fit
from longtail.data.mapper import Mapper, mask_edges
from longtail.data.store import starts
from longtail.ops.outlines import edge_bitmap

SCALES = (0.5, 1.6)
"""How much larger a pasted object is than in its own scene, at the least and at the most."""
MOST_HIDDEN = 0.2
"""The most of any object's box that a pasted object's box may cover."""
_PLACES_TO_TRY = 16


class Paster:
    def __init__(
        self, datasets: Sequence[Dataset], labels: np.ndarray, mapper: Mapper, count: int
    ) -> None:
        """`labels` has each object's class, or -1. Each scene is offered `count` objects."""
        self.datasets, self.labels, self.mapper = datasets, labels, mapper
        self._starts = starts(len(data.store.category) for data in datasets)
        has_mask = np.concatenate([np.diff(data.store.mask_starts) > 0 for data in datasets])
        self._objects = np.flatnonzero(has_mask & (labels >= 0))
        classes = labels[self._objects]
        self._odds = np.cumsum(1 / np.bincount(classes)[classes])
        self.count = count if len(classes) else 0

    def __call__(self, scene: Sample, side: int, rng: np.random.Generator) -> Sample:
        for _ in range(self.count):
            index = self._objects[np.searchsorted(self._odds, rng.uniform(0, self._odds[-1]))]
            piece = self._cut_out(index, side, np.exp(rng.uniform(*np.log(SCALES))))
            if rng.random() < 0.5 and self.mapper.flip_axis != "none":
                piece = self.mapper.flip(piece)
            scene = paste(scene, piece, rng)
        return scene if self.mapper.with_masks else scene._replace(edges=())

    def _cut_out(self, index: int, side: int, zoom: float) -> Sample:
        """An object in a picture the size of its box."""
        part = int(np.searchsorted(self._starts, index, "right")) - 1
        dataset, own = self.datasets[part], index - self._starts[part]
        store = dataset.store
        image = int(np.searchsorted(store.object_starts, own, "right")) - 1
        size, (x, y, width, height) = dataset.sizes[image], store.boxes[own]
        box = np.array([[x, y, x + width, y + height]]).clip(0, np.tile(size[::-1], 2))
        pixels = self.mapper.plain(dataset, 0, image).image
        whole = Sample(pixels, box, self.labels[[index]], [mask_edges(store.mask(own))])
        low = np.minimum(box[0, 1::-1].astype(int), size - 1)
        piece = crop(whole, low, (np.ceil(box[0, :1:-1]).astype(int) - low).clip(1))
        return scaled(piece, zoom * fit(size, side, self.mapper.longest_side)[0] / size[0])


def paste(scene: Sample, piece: Sample, rng: np.random.Generator) -> Sample:
    """Puts the pixels of `piece`'s mask where they hide little, if there is such a place."""
    size, room = np.array(piece.image.shape[:2]), np.array(scene.image.shape[:2])
    if (size > room).any():
        return scene
    corners = rng.integers(room - size + 1, size=(_PLACES_TO_TRY, 2))
    low, high = (np.tile(point[:, None, ::-1], 2) for point in (corners, corners + size))
    hidden = areas(scene.boxes.clip(low, high))
    free = corners[(hidden <= MOST_HIDDEN * areas(scene.boxes)).all(1)]
    mask = edge_bitmap(piece.edges[0], *size)
    if not (len(free) and mask.any() and areas(piece.boxes).all()):
        return scene
    (top, left), (bottom, right), image = free[0], free[0] + size, scene.image.copy()
    np.copyto(image[top:bottom, left:right], piece.image, where=mask[..., None])
    return joined(image, scene, moved(piece, free[0]))
