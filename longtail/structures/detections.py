"""A model's detections, on its device."""

from typing import NamedTuple

from detectron2.structures import Boxes, Instances
from torch import Tensor


class Detections(NamedTuple):
    """Room for K detections in each of B images, in the pixels of the batch."""

    boxes: Tensor  # [B, K, 4]
    scores: Tensor  # [B, K]
    classes: Tensor  # [B, K]
    proposal: Tensor  # [B, K], the RoI that each came from
    valid: Tensor  # [B, K]; the others are padding
    masks: Tensor | None = None  # [B, K, M, M], probabilities within the box

    def instances(self, image: int, size: tuple[int, int]) -> Instances:
        keep = self.valid[image]
        instances = Instances(
            size,
            pred_boxes=Boxes(self.boxes[image, keep]),
            scores=self.scores[image, keep],
            pred_classes=self.classes[image, keep],
        )
        if self.masks is not None:
            instances.pred_masks = self.masks[image, keep, None]
        return instances
