"""Handing a store and some detections to hotcoco.

It sees images, categories and objects numbered from 1 in the store's order, because the
evaluators mistake an id of 0 for no match, and repeated ids for one object.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import hotcoco
import msgspec
import numpy as np

from longtail.data.records import RunLengths
from longtail.data.segmentation import as_rle
from longtail.data.store import Store, owners
from longtail.errors import UserError
from longtail.evaluation.results import MasksInFile
from longtail.garbage import without_gc
from longtail.structures.predictions import Predictions

_DETECTIONS_AT_ONCE = 60_000


@dataclass(frozen=True)
class GroundTruth:
    """Annotated objects, as columns."""

    image: np.ndarray
    category: np.ndarray
    boxes: np.ndarray
    areas: np.ndarray
    masks: list[Any] | None
    crowd: np.ndarray


@dataclass(frozen=True)
class Task:
    """All that an evaluator needs."""

    sizes: np.ndarray
    num_categories: int
    objects: GroundTruth
    detections: Predictions
    not_exhaustive: list[list[int]] | None
    """Each image's partly labelled categories, or None under COCO's rules."""

    @property
    def kind(self) -> str:
        return "bbox" if self.objects.masks is None else "segm"


def tasks_in_pieces(
    store: Store, results: Predictions, rows: np.ndarray, kind: str, federated: bool
) -> Iterator[Task]:
    """A few categories at a time, which are scored apart anyway, so that memory stays bounded."""
    counts = np.bincount(results.category[rows], minlength=len(store.categories))
    edges = np.flatnonzero(np.diff(counts.cumsum() // _DETECTIONS_AT_ONCE)) + 1
    for start, stop in pairwise([0, *edges.tolist(), len(counts)]):
        yield build_task(store, results, rows, kind, federated, range(start, stop))


@without_gc()
def build_task(
    store: Store,
    results: Predictions,
    rows: np.ndarray,
    kind: str,
    federated: bool,
    categories: range | None = None,
) -> Task:
    """The store's objects and `rows` of the results, which must all be of checked classes.

    With `categories`, it has only those, numbered from 0.
    """
    categories = categories or range(len(store.categories))
    first = categories.start

    def are_wanted(column: np.ndarray) -> np.ndarray:
        return (first <= column) & (column < categories.stop)

    rows, own = rows[are_wanted(results.category[rows])], np.flatnonzero(are_wanted(store.category))
    sizes, crowd, object_masks = np.array(store.sizes), store.crowd[own], None
    detections = replace(results, masks=None)[rows]
    detections = replace(detections, category=detections.category - first)
    if kind == "segm":
        detections = replace(detections, masks=_detection_masks(results, rows, sizes))
        object_masks = [_object_mask(store, index) for index in own.tolist()]
        crowd |= np.diff(store.mask_starts)[own] == 0  # with no mask, neither missed nor found
    sizes[sizes[:, 0] == 0] = 2**12  # of no stated size and with no detection: any size will do
    # The lvis package drops empty detections once it has applied the cap. pycocotools keeps them.
    if federated:
        detections = detections[areas_of(detections) > 0]
    objects = GroundTruth(
        store.object_images[own],
        store.category[own] - first,
        store.boxes[own],
        store.areas[own],
        object_masks,
        crowd,
    )
    partly: list[list[int]] = [[] for _ in sizes]
    wanted = are_wanted(store.not_exhaustive)
    pairs = owners(store.not_exhaustive_starts)[wanted], store.not_exhaustive[wanted] - first
    for image, category in np.transpose(pairs).tolist():
        partly[image].append(category)
    return Task(sizes, len(categories), objects, detections, partly if federated else None)


def areas_of(detections: Predictions) -> np.ndarray:
    """Of their masks, which must be run lengths, or else of their boxes."""
    if detections.masks:
        return hotcoco.mask.area(list(detections.masks)).astype(float)
    return detections.boxes[:, 2] * detections.boxes[:, 3]


def _detection_masks(results: Predictions, rows: np.ndarray, sizes: np.ndarray) -> list[Any]:
    """Their run lengths. Fills in the `sizes` of images that state none."""
    known = sizes.tolist()
    masks: list[Any] = list(results[rows].masks or [None] * len(rows))
    for number, image in enumerate(results.image[rows].tolist()):
        mask = masks[number]
        try:
            if not mask:
                raise ValueError("it is missing, and other detections have one")
            if isinstance(mask, list):
                mask = masks[number] = as_rle(mask, *known[image])
            elif not isinstance(mask["counts"], str):
                mask = masks[number] = as_rle(msgspec.convert(mask, RunLengths), *known[image])
            if not known[image][0]:
                known[image] = sizes[image] = mask["size"]
            if mask["size"] != known[image]:
                raise ValueError(f"its size is {mask['size']}, and its image's {known[image]}")
            _check_whole(mask)
        except (ValueError, TypeError, KeyError, msgspec.ValidationError) as error:
            where = f"Detection {rows[number]}"
            if isinstance(file := results.masks, MasksInFile):
                where = f"{file.path}: detection {file.numbers[rows[number]]}"
            raise UserError(f"{where} has a bad segmentation ({error}).") from error
    return masks


def _check_whole(rle: Any) -> None:
    """Raises ValueError if run lengths are damaged, or cover less than their image."""
    hotcoco.mask.area(rle)
    try:  # hotcoco refuses only runs that are too long, so whole ones overflow a smaller image
        hotcoco.mask.area({"size": [1, math.prod(rle["size"]) - 1], "counts": rle["counts"]})
    except ValueError:
        return
    raise ValueError("its run lengths are cut short")


def _object_mask(store: Store, index: int) -> Any:
    mask = store.mask(index)
    if mask is None:
        x, y, width, height = store.boxes[index].tolist()
        return [[x, y, x + width, y, x + width, y + height, x, y + height]]
    return mask if isinstance(mask, list) else as_rle(mask, *mask.size)


def image_records(task: Task) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The images and the categories, as an annotation file would list them."""
    objects, found = task.objects, task.detections
    images: list[dict[str, Any]] = [
        {"id": number, "height": height, "width": width, "file_name": ""}
        for number, (height, width) in enumerate(task.sizes.tolist(), 1)
    ]
    if task.not_exhaustive is not None:
        for image, partly in zip(images, task.not_exhaustive, strict=True):
            image["not_exhaustive_category_ids"] = [category + 1 for category in partly]
            image["neg_category_ids"] = []
        count = task.num_categories
        absent = np.setdiff1d(
            found.image * count + found.category, objects.image * count + objects.category
        )
        for pair in absent.tolist():
            images[pair // count]["neg_category_ids"].append(pair % count + 1)
    categories = [
        {"id": n + 1, "name": str(n), "frequency": "f"} for n in range(task.num_categories)
    ]
    return images, categories


@without_gc()
def evaluate(task: Task, by_size: bool = True) -> hotcoco.COCOeval:
    """Matches and accumulates. Caps are the caller's business: none is applied here."""
    objects, found = task.objects, task.detections
    truth = hotcoco.COCO.from_arrays(
        *image_records(task),
        objects.image + 1,
        objects.category + 1,
        objects.boxes,
        area=objects.areas,
        iscrowd=objects.crowd,
        segmentation=objects.masks,
    )
    columns = [found.image + 1, found.boxes, found.scores, found.category + 1]
    detections = truth.load_res(np.column_stack(columns), segmentation=found.masks)  # type: ignore[arg-type]
    if found.masks:
        detections.update_anns(ids=np.arange(1, len(found) + 1), area=areas_of(found))

    federated = task.not_exhaustive is not None
    with warnings.catch_warnings(action="ignore"):  # that the cap is not the standard one
        evaluator = hotcoco.COCOeval(
            truth, detections.cap_detections_per_image(None), task.kind, lvis_style=federated
        )
        evaluator.params.max_dets = [2**30]
        if not by_size:
            evaluator.params.area_rng, evaluator.params.area_rng_lbl = [[0, 1e10]], ["all"]
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator


def precision(task: Task) -> np.ndarray:
    """[10 IoU thresholds, 101 recalls, categories, 4 sizes]; NaN where there are no objects."""
    accumulated = evaluate(task).eval
    assert accumulated is not None
    values = np.asarray(accumulated["precision"])[..., 0]
    return np.where(values < 0, np.nan, values)
