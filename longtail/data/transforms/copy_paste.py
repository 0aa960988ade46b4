"""Copy-paste (Ghiasi et al., 2021), with every class pasted equally often."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from longtail.data.datasets import Dataset
from longtail.data.images import BrokenImage
from longtail.data.mapper import Mapper
from longtail.data.sources import Scenes
from longtail.ops.outlines import edge_bitmap
from longtail.structures.batch import Sample

ZOOMS = (0.5, 1.6)
"""How much larger a pasted object is than in its own scene, at the least and at the most."""
MAX_HIDDEN = 0.2
"""The most of any object's box that a pasted object's box may cover."""
_PLACES_TO_TRY = 16


class PastedScenes(Scenes):
    """Scenes that are each offered `count` objects from others. The mapper must give masks."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        labels: np.ndarray,
        mapper: Mapper,
        skip_empty: bool,
        count: int,
    ) -> None:
        super().__init__(datasets, labels, mapper, skip_empty)
        self.count, (self._homes, self._classes) = count, self.objects()
        self._odds = np.cumsum(1 / np.bincount(self._classes)[self._classes])

    def load(self, entry: np.ndarray, side: int, rng: np.random.Generator) -> Sample:
        scene = super().load(entry, side, rng)
        for drawn in np.searchsorted(self._odds, rng.uniform(0, self._odds[-1], self.count)):
            with suppress(BrokenImage):  # it is reported when it is drawn as a scene
                donor = self.scene(self._homes[drawn], side, np.exp(rng.uniform(*np.log(ZOOMS))))
                if len(own := np.flatnonzero(donor.classes == self._classes[drawn])):
                    piece = cut_out(donor, rng.choice(own))
                    piece = self.mapper.flip(piece) if rng.random() < 0.5 else piece
                    scene = paste(scene, piece, rng)
        return scene


def cut_out(scene: Sample, index: int) -> Sample:
    """One object, in a picture the size of its box."""
    box = scene.boxes[index]
    (left, top), (right, bottom) = box[:2].astype(int), np.ceil(box[2:]).astype(int)
    alone = scene.only(np.arange(len(scene.boxes)) == index)
    return _moved(alone, -left, -top)._replace(image=scene.image[top:bottom, left:right])


def paste(scene: Sample, piece: Sample, rng: np.random.Generator) -> Sample:
    """Puts the pixels of `piece`'s mask where they hide little, if there is such a place."""
    size, room = np.array(piece.image.shape[1::-1]), np.array(scene.image.shape[1::-1])
    if (size > room).any():
        return scene
    corners = rng.integers(room - size + 1, size=(_PLACES_TO_TRY, 2))
    low, high = (np.tile(point[:, None], 2) for point in (corners, corners + size))
    hidden = _areas(scene.boxes.clip(low, high))
    free = corners[(hidden <= MAX_HIDDEN * _areas(scene.boxes)).all(1)]
    mask = edge_bitmap(piece.edges[0], *piece.image.shape[:2])
    if not (len(free) and mask.any()):
        return scene
    (left, top), (right, bottom), image = free[0], free[0] + size, scene.image.copy()
    np.copyto(image[top:bottom, left:right], piece.image, where=mask[..., None])
    piece = _moved(piece, left, top)
    boxes, classes = np.vstack([scene.boxes, piece.boxes]), np.append(scene.classes, piece.classes)
    return Sample(image, boxes, classes, [*scene.edges, *piece.edges])


def _moved(sample: Sample, x: int, y: int) -> Sample:
    shift = np.array([x, y, x, y, 0], np.float32)
    edges = [part + shift for part in sample.edges]
    return sample._replace(boxes=sample.boxes + shift[:4], edges=edges)


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)
