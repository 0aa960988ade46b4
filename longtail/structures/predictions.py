"""Detections on the host. `Detections` is their padded form on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Predictions:
    """D detections in any number of images, as columns, in the original images' pixels."""

    image: np.ndarray  # [D], indices into a list of images
    category: np.ndarray  # [D], indices into a list of classes
    boxes: np.ndarray  # [D, 4] float64, as x, y, width, height
    scores: np.ndarray  # [D]
    masks: Sequence[Any] | None = None
    """COCO's `segmentation` of each. An export's check has the mask head's grids here."""

    @staticmethod
    def from_corners(
        image: np.ndarray,
        category: np.ndarray,
        corners: np.ndarray,
        scores: np.ndarray,
        masks: Sequence[Any] | None = None,
    ) -> "Predictions":
        """From boxes as x1, y1, x2, y2."""
        boxes = corners.astype(float)
        boxes[:, 2:] -= boxes[:, :2]
        return Predictions(image, category, boxes, scores, masks)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, keep: np.ndarray) -> "Predictions":
        """The detections that an array of indices or of booleans selects."""
        rows = np.flatnonzero(keep) if keep.dtype == bool else keep
        masks = None if self.masks is None else [self.masks[row] for row in rows.tolist()]
        return Predictions(
            self.image[rows], self.category[rows], self.boxes[rows], self.scores[rows], masks
        )

    @property
    def corners(self) -> np.ndarray:
        """The boxes as x1, y1, x2, y2, in the model's float32."""
        x_y, sides = self.boxes[:, :2], self.boxes[:, 2:]
        return np.hstack([x_y, x_y + sides]).astype(np.float32)
