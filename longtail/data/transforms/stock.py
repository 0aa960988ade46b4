"""detectron2's `Augmentation` objects as transforms."""

import numpy as np
from detectron2.data import transforms as T

from longtail.data.images import Size
from longtail.data.outlines import with_vertical_edges
from longtail.data.transforms.base import Context, Transform
from longtail.data.transforms.crop import clipped
from longtail.structures.batch import Sample


class StockAugmentation(Transform):
    """Applies an `Augmentation` to the image, the boxes and the masks.

    An `Augmentation` cannot say what size it will give. If that is always the same, pass it as
    `size`. Otherwise batches are grouped as though it kept the size, and may need more padding.
    """

    def __init__(
        self, augmentation: T.Augmentation, size: Size | None = None, needs_masks: bool = False
    ) -> None:
        self.augmentation, self.size, self.needs_masks = augmentation, size, needs_masks

    def output_size(self, sizes: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.size, sizes.shape) if self.size else sizes

    def __call__(self, sample: Sample, context: Context) -> Sample:
        inputs = _SampleInput(sample)
        self.augmentation(inputs)
        return inputs.sample._replace(image=np.require(inputs.image, requirements=["C", "W"]))


class _SampleInput(T.AugInput):
    """What an `Augmentation` reads its arguments from, and hands its `Transform` to."""

    image: np.ndarray

    def __init__(self, sample: Sample) -> None:
        super().__init__(sample.image, boxes=sample.boxes)
        self.sample = sample

    def transform(self, transform: T.Transform) -> None:
        # One step at a time, or padding would bring back what a crop has cut from a mask.
        for step in T.TransformList([transform]).transforms:
            self.sample = _apply(step, self.sample._replace(image=self.image))
            self.image, self.boxes = self.sample.image, self.sample.boxes


def _apply(step: T.Transform, sample: Sample) -> Sample:
    result = sample._replace(image=step.apply_image(np.ascontiguousarray(sample.image)))
    if not len(sample.boxes):
        return result
    corners = sample.boxes.reshape(-1, 2)
    is_in_place = np.array_equal(step.apply_coords(corners.copy()), corners)
    if is_in_place and result.image.shape == sample.image.shape:  # only the colors have changed
        return result
    edges = [with_vertical_edges(part) for part in sample.edges]
    for part in filter(len, edges):
        part[:, :4] = step.apply_coords(part[:, :4].reshape(-1, 2).astype(float)).reshape(-1, 4)
    return clipped(result._replace(boxes=step.apply_box(sample.boxes), edges=edges))
