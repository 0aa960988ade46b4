"""Two variants of AP that judge the same detections differently: pooled, and by boundaries."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import cv2
import hotcoco
import numpy as np

from longtail.data.segmentation import as_rle
from longtail.evaluation.matching import GroundTruth, Task, areas_of, image_records, precision
from longtail.structures.predictions import Predictions


def pooled_precision(task: Task, pools: np.ndarray) -> np.ndarray:
    """AP-pool (Dave et al., 2021): one ranking for all categories with the same number in `pools`.

    Detections still match objects of their own category only. So each pair of an image and a
    category becomes an image, and each pool a category.
    """
    count, parts = task.num_categories, (task.objects, task.detections)
    pairs = np.unique(np.concatenate([part.image * count + part.category for part in parts]))

    def pooled(part: Any) -> Any:
        image = np.searchsorted(pairs, part.image * count + part.category)
        return replace(part, image=image, category=pools[part.category])

    objects, detections = map(pooled, parts)
    partly = None
    if task.not_exhaustive is not None:
        partly = [
            [int(pools[category])] if category in task.not_exhaustive[image] else []
            for image, category in (divmod(pair, count) for pair in pairs.tolist())
        ]
    return precision(Task(task.sizes[pairs // count], pools.max() + 1, objects, detections, partly))


def boundary_precision(task: Task) -> np.ndarray:
    """Boundary AP (Cheng et al., 2021): masks match by the lesser of mask and boundary IoU."""
    from faster_coco_eval import COCO, COCOeval_faster

    class Evaluator(COCOeval_faster):
        def _prepare(self) -> None:
            """Keeps the records' own boundaries, where the library would erode whole images."""
            self.params.compute_boundary = False
            super()._prepare()
            self.params.compute_boundary = True

    labels, predicted = task.objects, task.detections
    objects = _records(task, labels, area=labels.areas, iscrowd=labels.crowd.astype(int))
    detections = _records(
        task,
        predicted,
        area=areas_of(predicted),
        score=predicted.scores,
        iscrowd=0 * predicted.image,
    )
    rivals = defaultdict(list)
    for record in objects:
        record["boundary"] = _boundary(record["segmentation"])
        rivals[record["image_id"], record["category_id"]].append(record["segmentation"])
    for record in detections:
        # A mask that overlaps no object by half cannot match, whatever its boundary is.
        mask, own = record["segmentation"], rivals[record["image_id"], record["category_id"]]
        can_match = own and hotcoco.mask.iou([mask], own, [False] * len(own)).max() >= 0.5
        record["boundary"] = _boundary(mask) if can_match else mask

    images, categories = image_records(task)
    truth, found = (
        COCO({"images": images, "categories": categories, "annotations": part})
        for part in (objects, detections)
    )
    evaluator = Evaluator(truth, found, "boundary", lvis_style=task.not_exhaustive is not None)
    evaluator.params.maxDets = [int(np.bincount(task.detections.image, minlength=1).max()) + 1]
    evaluator.evaluate()
    evaluator.accumulate()
    values = np.asarray(evaluator.eval["precision"])[..., 0]
    return np.where(values < 0, np.nan, values)


def _records(
    task: Task, part: GroundTruth | Predictions, **extra: np.ndarray
) -> list[dict[str, Any]]:
    assert part.masks is not None
    sizes = task.sizes[part.image].tolist()
    columns = {
        "id": range(1, len(part.image) + 1),
        "image_id": (part.image + 1).tolist(),
        "category_id": (part.category + 1).tolist(),
        "bbox": part.boxes.tolist(),
        **{key: values.tolist() for key, values in extra.items()},
        "segmentation": [
            as_rle(mask, *size) if isinstance(mask, list) else mask
            for mask, size in zip(part.masks, sizes, strict=True)
        ],
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _boundary(rle: Any) -> Any:
    """The band inside a mask's edge, 2% of the image's diagonal wide. Only its box is eroded."""
    depth = max(1, round(0.02 * math.hypot(*rle["size"])))
    x, y, width, height = hotcoco.mask.to_bbox(rle).astype(int)
    if min(width, height) <= 2 * depth:
        return rle
    mask = hotcoco.mask.decode(rle)
    window, square = mask.T[x : x + width, y : y + height], np.ones((2 * depth + 1,) * 2, np.uint8)
    window -= cv2.erode(window, square, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
    return hotcoco.mask.encode(mask)
