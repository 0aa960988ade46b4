"""Two variants of AP that judge the same detections differently: pooled, and by boundaries."""

from dataclasses import replace
from typing import Any

import numpy as np

from longtail.evaluation.matching import Instances, Task, image_records, precision


def pooled_precision(task: Task, pools: np.ndarray) -> np.ndarray:
    """AP-pool (Dave et al., 2021): one ranking for all categories with the same number in `pools`.

    Detections still match objects of their own category only. So each pair of an image and a
    category becomes an image, and each pool a category.
    """
    count, parts = task.num_categories, (task.objects, task.detections)
    pairs = np.unique(np.concatenate([part.image * count + part.category for part in parts]))
    objects, detections = (
        replace(
            part,
            image=np.searchsorted(pairs, part.image * count + part.category),
            category=pools[part.category],
        )
        for part in parts
    )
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

    def dataset(part: Instances) -> Any:
        assert part.masks is not None
        zeros = np.zeros(len(part.image))
        columns = {
            "id": range(1, len(part.image) + 1),
            "image_id": (part.image + 1).tolist(),
            "category_id": (part.category + 1).tolist(),
            "area": part.areas.tolist(),
            "bbox": part.boxes.tolist(),
            "score": (zeros if part.scores is None else part.scores).tolist(),
            "iscrowd": (zeros if part.crowd is None else part.crowd).astype(int).tolist(),
            "segmentation": part.masks,
        }
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return COCO({"images": images, "categories": categories, "annotations": rows})

    images, categories = image_records(task)
    federated = task.not_exhaustive is not None
    evaluator = COCOeval_faster(
        dataset(task.objects), dataset(task.detections), "boundary", lvis_style=federated
    )
    evaluator.params.maxDets = [
        int(np.bincount(task.detections.image, minlength=1).max()) + 1
    ]  # no cap
    evaluator.evaluate()
    evaluator.accumulate()
    values = np.asarray(evaluator.eval["precision"])[..., 0]
    return np.where(values < 0, np.nan, values)
