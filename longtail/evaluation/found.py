"""From batches of images to records for a results file."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail import ops
from longtail.data.records import Id, RunLengths
from longtail.evaluation.results import Detection
from longtail.structures.batch import Batch
from longtail.structures.detections import Detections


class Found(NamedTuple):
    """The detections of a batch, on the host, in the pixels of the original pictures."""

    batch: Sequence[int]
    """The pictures that were looked at."""
    image: np.ndarray
    classes: np.ndarray
    boxes: np.ndarray  # x1, y1, x2, y2
    scores: np.ndarray
    masks: list[str] | None

    def of(self, image: int) -> "Found":
        rows = np.flatnonzero(self.image == image)
        masks = None if self.masks is None else [self.masks[row] for row in rows.tolist()]
        columns = (self.image, self.classes, self.boxes, self.scores)
        return Found._make([[image], *(column[rows] for column in columns), masks])


def to_original(found: Detections, batch: Batch, images: Sequence[int], sizes: np.ndarray) -> Found:
    """`images` are the batch's places in `sizes`, the heights and widths of the pictures."""
    original = torch.from_numpy(sizes[images]).to(batch.sizes.device)
    scale = (original.double() / batch.sizes).float().flip(1).repeat(1, 2)
    boxes = ops.clip_boxes(found.boxes * scale[:, None], original)
    image, slot = (found.valid & (boxes[..., 2:] > boxes[..., :2]).all(-1)).nonzero().unbind(1)
    boxes, masks = boxes[image, slot], None
    if found.masks is not None:
        masks = ops.encode_masks(found.masks[image, slot], boxes, original[image])

    def host(values: Tensor) -> np.ndarray:
        return values.cpu().numpy()

    classes, scores = found.classes[image, slot], found.scores[image, slot]
    return Found(
        images, np.array(images)[host(image)], host(classes), host(boxes), host(scores), masks
    )


def as_records(
    found: Found, image_ids: Sequence[Id], category_ids: Sequence[Id | None], sizes: np.ndarray
) -> list[Detection]:
    """With the user's own ids. A class whose id is None is not in their file, and is left out."""
    boxes = found.boxes.astype(float)
    boxes[:, 2:] -= boxes[:, :2]
    masks: Iterable[RunLengths | None] = [None] * len(boxes)
    if found.masks is not None:
        masks = map(RunLengths, sizes[found.image].tolist(), found.masks)
    records: Iterator[Detection] = map(
        Detection,
        [image_ids[image] for image in found.image.tolist()],
        [category_ids[label] for label in found.classes.tolist()],
        boxes.round(3).tolist(),
        found.scores.tolist(),
        masks,
    )
    return [record for record in records if record.category_id is not None]
