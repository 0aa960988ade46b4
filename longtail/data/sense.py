"""Checks that boxes make sense in their images and beside their masks.

A file can be well formed and still teach nothing, because its boxes follow another convention.
That shows in a large share of its boxes, whereas real data has a few sloppy ones.
"""

import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from longtail.data.segmentation import measure
from longtail.data.store import Store
from longtail.errors import UserError

_ROUNDING = 0.05  # pixels; a box that overshoots by less is left as it is
_FAR_OUTSIDE = 0.2  # the share of a box's area that is too much to be a slip of the hand
_MAX_FRACTIONAL_SHARE = 0.05
_MAX_FAR_SHARE = 0.35  # amodal boxes of crowds reach well past the edge, so this is generous
_MAX_EXPLAINED_FAR_SHARE = 0.03  # where another convention would fit every box
_MIN_FAR_BOXES = 4
_MAX_DISAGREEING_SHARE = 0.15  # LVIS has 1.3%
_MASKS_COMPARED = 500

_CORNERS = "They look like x1, y1, x2, y2, and were read as x, y, width, height"
_CENTRES = "They look like centre x, centre y, width, height, and were read as starting at a corner"
_SWAPPED = "They would fit if x and y, or the images' width and height, were swapped"
_CORNERS_FOR_CENTRES = "They look as if they start at a corner, where YOLO has the centre"


def checked_for_sense(store: Store, sizes: np.ndarray, source: str) -> Store:
    """The store with its boxes clipped to `sizes` [I, 2], in which 0 means unknown.

    Raises a UserError with the likely cause if the boxes cannot be what the user meant.
    """
    rows = np.flatnonzero((store.boxes[:, 2] > 0) & (store.boxes[:, 3] > 0))
    if not len(rows):
        return store
    limits = np.where(sizes > 0, sizes, np.inf)[store.object_images[rows], ::-1]
    boxes = store.boxes[rows]
    overshoots = ~_fit(boxes[:, :2], boxes[:, :2] + boxes[:, 2:], limits, _ROUNDING)
    for are_wrong, problem in _problems(store, rows, boxes, limits, overshoots):
        first = rows[are_wrong.argmax()]
        image = store.object_images[first]
        name = os.fsdecode(store.file_names[image]) or f"image {store.image_id(image)!r}"
        box = ", ".join(f"{value:g}" for value in store.boxes[first])
        size = f" ({sizes[image, 1]}×{sizes[image, 0]})" if sizes[image, 0] else ""
        raise UserError(f"{source}: {problem}. The first is [{box}] in {name}{size}.")
    if not overshoots.any():
        return store
    return _with_boxes(store, rows[overshoots], _clipped(boxes[overshoots], limits[overshoots]))


def _problems(
    store: Store, rows: np.ndarray, boxes: np.ndarray, limits: np.ndarray, overshoots: np.ndarray
) -> Iterator[tuple[np.ndarray, str]]:
    """Which of `boxes` show each problem, and what it is. The most telling come first."""

    def counted(are_wrong: np.ndarray, problem: str) -> tuple[np.ndarray, str]:
        return are_wrong, f"{are_wrong.sum():,} of {len(rows):,} boxes {problem}"

    x, y, width, height = boxes.T
    areas, largest = width * height, np.maximum(np.maximum(x, y), np.maximum(width, height))
    fractional = (largest <= 1.01) & (areas < 1)
    if fractional.mean() > _MAX_FRACTIONAL_SHARE:
        cause = "They look normalised, as fractions of the image's size, and must be in pixels"
        yield counted(fractional, f"lie within one pixel. {cause}")

    inside = np.ones(len(rows))
    inside[overshoots] = _clipped(boxes[overshoots], limits[overshoots])[:, 2:].prod(1)
    inside[overshoots] /= areas[overshoots]
    outside, far = inside == 0, inside < 1 - _FAR_OUTSIDE
    convention = _other_convention(boxes, limits) if far.any() else None
    max_share = _MAX_EXPLAINED_FAR_SHARE if convention else _MAX_FAR_SHARE
    is_common = far.sum() >= _MIN_FAR_BOXES and far.mean() > max_share
    advice = "Were the images resized or cropped after they were labelled? Correct the boxes"
    if is_common and not outside[far].all():
        yield counted(far, f"reach far outside their images. {convention or advice}")
    if outside.any():
        likely = convention if convention and is_common else advice
        yield counted(outside, f"lie wholly outside their images. {likely}")

    if ((width > x) & (height > y)).all():
        stated, as_corners = store.areas[rows], (width - x) * (height - y)
        by_area = np.isclose(stated, as_corners, rtol=0.01) & (as_corners < 0.9 * areas)
        if by_area.mean() > 0.5 and not store.has_masks:
            yield counted(by_area, f"disagree with their areas. {_CORNERS}")

    reach = np.maximum(x + width, y + height)
    if len(rows) >= 20 and 80 < reach.max() <= 100.5 and 300 <= np.median(limits) < np.inf:
        cause = "They look like percentages of the image's size, and must be in pixels"
        yield counted(reach > 0, f"lie within 100 pixels of the corner. {cause}")

    yield from _disagreeing_masks(store, rows)


def _other_convention(boxes: np.ndarray, limits: np.ndarray) -> str | None:
    """The convention, if any, by which nearly all the boxes would lie inside their images."""
    first, second = boxes[:, :2], boxes[:, 2:]
    centres = first + second / 2  # what a YOLO file's first two numbers were taken for
    readings = [
        (_CORNERS, first, second, limits),
        (_CENTRES, first - second / 2, centres, limits),
        (_SWAPPED, first, first + second, limits[:, ::-1]),
        (_CORNERS_FOR_CENTRES, centres, second, limits),
        (_CORNERS_FOR_CENTRES, centres, centres + second, limits),
    ]
    for cause, low, high, own_limits in readings:
        if (_fit(low, high, own_limits, 2) & (low < high).all(1)).mean() >= 0.98:
            return cause
    return None


def _disagreeing_masks(store: Store, rows: np.ndarray) -> Iterator[tuple[np.ndarray, str]]:
    """Compares a fixed sample, which shows a share as well as all of them would."""
    places = np.flatnonzero(np.diff(store.mask_starts)[rows])
    count = min(len(places), _MASKS_COMPARED)
    sample = np.sort(np.random.default_rng(0).choice(places, count, replace=False))
    around = np.array([measure(store.mask(row) or [])[0] for row in rows[sample]]).reshape(-1, 4)
    boxes = store.boxes[rows[sample]]
    low = np.maximum(boxes[:, :2], around[:, :2])
    high = np.minimum(boxes[:, :2] + boxes[:, 2:], around[:, :2] + around[:, 2:])
    shared = (high - low).clip(0).prod(1)
    iou = shared / (boxes[:, 2:].prod(1) + around[:, 2:].prod(1) - shared)
    corners = np.hstack([around[:, :2], around[:, :2] + around[:, 2:]])
    are_corners = np.abs(boxes - corners).max(1) <= 1
    disagree = (iou < 0.5) | are_corners
    disagree &= (np.abs(boxes - around).max(1) > 3) & around[:, 2:].any(1)
    if disagree.sum() > _MAX_DISAGREEING_SHARE * len(sample):
        cause = "Were the boxes or the masks moved or rescaled without the others? Correct them"
        if are_corners[disagree].mean() > 0.5:
            cause = _CORNERS
        elif np.median(around[disagree].max(1)) <= 1:
            cause = "The polygons look normalised, and must be in pixels"
        problem = f"{disagree.mean():.0%} of the boxes disagree with their own masks. {cause}"
        yield np.isin(np.arange(len(rows)), sample[disagree]), problem


def _fit(low: np.ndarray, high: np.ndarray, limits: np.ndarray, margin: float) -> np.ndarray:
    fits = (low >= -margin) & (high <= limits + margin)
    return fits[:, 0] & fits[:, 1]


def _clipped(boxes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    low, high = boxes[:, :2].clip(0, limits), (boxes[:, :2] + boxes[:, 2:]).clip(0, limits)
    return np.hstack([low, high - low])


def _with_boxes(store: Store, rows: np.ndarray, clipped: np.ndarray) -> Store:
    boxes, areas = np.array(store.boxes), np.array(store.areas)
    boxes[rows], areas[rows] = clipped, np.minimum(areas[rows], clipped[:, 2] * clipped[:, 3])
    repair = "boxes that reach outside their images, clipped"
    repairs = store.repairs | {repair: store.repairs.get(repair, 0) + len(rows)}
    return replace(store, boxes=boxes, areas=areas, repairs=repairs, folder=None)
