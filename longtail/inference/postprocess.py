"""From a batch's detections on the device to predictions on the host."""

from collections.abc import Sequence

import numpy as np
import torch

from longtail import ops
from longtail.structures.batch import Batch
from longtail.structures.detections import Detections
from longtail.structures.predictions import Predictions


def to_original(
    found: Detections, batch: Batch, images: Sequence[int], sizes: np.ndarray
) -> Predictions:
    """Scales boxes and masks to the original images, and drops padding and empty boxes.

    `images` are the batch's rows of `sizes`, which holds the originals' heights and widths.
    """
    original = torch.from_numpy(sizes[images]).to(batch.sizes.device)
    scale = (original.double() / batch.sizes).float().flip(1).repeat(1, 2)
    boxes = ops.clip_boxes(found.boxes * scale[:, None], original)
    row, slot = (found.valid & (boxes[..., 2:] > boxes[..., :2]).all(-1)).nonzero().unbind(1)
    boxes, image, masks = boxes[row, slot], np.array(images)[row.cpu().numpy()], None
    if found.masks is not None:
        counts = ops.encode_masks(found.masks[row, slot], boxes, original[row])
        masks = [
            {"size": size, "counts": own}
            for size, own in zip(sizes[image].tolist(), counts, strict=True)
        ]
    columns = found.classes[row, slot], boxes, found.scores[row, slot]
    category, corners, scores = (column.cpu().numpy() for column in columns)
    return Predictions.from_corners(image, category, corners, scores, masks)
