"""Copy-paste (Ghiasi et al., 2021), with every class pasted equally often."""

from collections.abc import Iterator
from contextlib import suppress

import cv2
import numpy as np
from detectron2.config import CfgNode

from longtail.config.keys import add_check, add_keys
from longtail.data.images import BrokenImage
from longtail.data.sources import Scenes, Source
from longtail.data.transforms.base import TRANSFORM_REGISTRY, Context, Transform
from longtail.data.transforms.crop import moved
from longtail.data.transforms.flip import flipped
from longtail.ops.outlines import edge_bitmap
from longtail.structures.batch import Sample

add_keys({"INPUT.PASTE": 0})

ZOOM_RANGE = (0.5, 1.6)
"""The size of a pasted object, relative to its size in its own image."""
MAX_HIDDEN = 0.2
"""The largest fraction of any object's box that a pasted object's box may cover."""
_PLACES_TO_TRY = 16


class CopyPaste(Transform):
    """Tries `attempts` times to paste an object from `scenes` where it hides little."""

    needs_masks = True

    def __init__(self, scenes: Scenes, attempts: int, flip_direction: str) -> None:
        self.scenes, self.attempts, self.flip_direction = scenes, attempts, flip_direction
        self._donors, self._classes = scenes.objects()
        self._cumulative_weights = np.cumsum(1 / np.bincount(self._classes)[self._classes])

    def __call__(self, sample: Sample, context: Context) -> Sample:
        weights = self._cumulative_weights
        for index in np.searchsorted(weights, context.rng.uniform(0, weights[-1], self.attempts)):
            with suppress(BrokenImage):  # it is reported when it is drawn as a scene
                sample = self._attempt(sample, self._donors[index], self._classes[index], context)
        return sample

    def _attempt(self, sample: Sample, scene: int, label: int, context: Context) -> Sample:
        """The donor's image is decoded last, once the object is known to have a place."""
        rng = context.rng
        zoom = np.exp(rng.uniform(*np.log(ZOOM_RANGE)))
        donor = self.scenes.open(scene, lambda size: np.ceil(context.resize(size) * zoom))
        if not len(candidates := np.flatnonzero(donor.classes == label)):
            return sample
        index, is_flipped = rng.choice(candidates), rng.random() < 0.5
        box = donor.boxes[index]
        (left, top), (right, bottom) = box[:2].astype(int), np.ceil(box[2:]).astype(int)
        place = find_place(sample, right - left, bottom - top, rng)
        if place is None or not len(edges := donor.edges(index)):
            return sample
        pixels = donor.region(left, top, right, bottom)
        piece = moved(Sample(pixels, box[None], donor.classes[[index]], [edges]), -left, -top)
        return paste(sample, flipped(piece, self.flip_direction) if is_flipped else piece, *place)


def find_place(
    sample: Sample, width: int, height: int, rng: np.random.Generator
) -> tuple[int, int] | None:
    """The left and top of a random box of this size that hides little, if one is found."""
    size, room = np.array([width, height]), np.array(sample.image.shape[1::-1])
    if (size > room).any():
        return None
    corners = rng.integers(room - size + 1, size=(_PLACES_TO_TRY, 2))
    low, high = (np.tile(point[:, None], 2) for point in (corners, corners + size))
    hidden = _areas(sample.boxes.clip(low, high))
    free = corners[(hidden <= MAX_HIDDEN * _areas(sample.boxes)).all(1)]
    return tuple(free[0].tolist()) if len(free) else None


def paste(sample: Sample, piece: Sample, left: int, top: int) -> Sample:
    """Adds the one object of `piece`, and writes the pixels of its mask into `sample.image`."""
    height, width = piece.image.shape[:2]
    mask = edge_bitmap(piece.edges[0], height, width)
    if not mask.any():
        return sample
    image = np.require(sample.image, requirements=["C", "W"])
    cv2.copyTo(piece.image, mask.view(np.uint8), image[top : top + height, left : left + width])
    piece = moved(piece, left, top)
    return sample._replace(
        image=image,
        boxes=np.vstack([sample.boxes, piece.boxes]),
        classes=np.append(sample.classes, piece.classes),
        edges=[*sample.edges, *piece.edges],
    )


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


@TRANSFORM_REGISTRY.register()
def copy_paste(cfg: CfgNode, source: Source) -> Transform | None:
    """Only scenes are pasted into, and only if the data has masks."""
    if not (cfg.INPUT.PASTE and isinstance(source, Scenes)):
        return None
    has_masks = any(dataset.store.has_masks for dataset in source.datasets)
    return CopyPaste(source, cfg.INPUT.PASTE, cfg.INPUT.RANDOM_FLIP) if has_masks else None


@add_check
def _check_attempts(cfg: CfgNode) -> Iterator[str]:
    if cfg.INPUT.PASTE < 0:
        yield f"INPUT.PASTE must be 0 or more, not {cfg.INPUT.PASTE}."
