"""What the data hands to the model: samples, and batches of them as padded tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.ops import Outlines
from longtail.structures.nested import map_tensors


class Sample(NamedTuple):
    """An image as the model will see it, with its ground truth."""

    image: np.ndarray  # [height, width, 3]
    boxes: np.ndarray = np.zeros((0, 4))  # [objects, 4], as x1, y1, x2, y2
    classes: np.ndarray = np.zeros(0, np.int64)
    edges: Sequence[np.ndarray] = ()  # each object's outline, with no rows if it has no mask
    is_pseudo: bool = False
    """Whether its labels were made up or predicted. They then enter no class statistic."""
    localizes: bool = True
    """Whether it trains the RPN and the box and mask predictors, besides the classifier."""

    def only(self, keep: np.ndarray) -> "Sample":
        """With the objects at which `keep` is true."""
        edges = [part for part, kept in zip(self.edges, keep, strict=False) if kept]
        return self._replace(boxes=self.boxes[keep], classes=self.classes[keep], edges=edges)


class Batch(NamedTuple):
    """B images with room for G objects each. What lies in the padding is never used."""

    images: Tensor  # [B, H, W, 3]
    sizes: Tensor  # [B, 2], the height and width of each image
    boxes: Tensor  # [B, G, 4]
    classes: Tensor  # [B, G]
    counts: Tensor  # [B], how many of the G are objects
    is_pseudo: Tensor  # [B], as in `Sample`
    localizes: Tensor  # [B]
    outlines: Outlines

    def to(self, device: torch.device) -> "Batch":
        return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), self)

    def select(self, images: slice | Tensor) -> "Batch":
        outlines = self.outlines._replace(spans=self.outlines.spans[images])
        return Batch._make([*(field[images] for field in self[:-1]), outlines])


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def collate(samples: Sequence[Sample], size_divisibility: int) -> Batch:
    """Pads the samples to the largest of them. No object is ever dropped."""
    sizes = np.array([sample.image.shape[:2] for sample in samples])
    height, width = (round_up(int(side), size_divisibility) for side in sizes.max(0))
    counts = [len(sample.boxes) for sample in samples]
    slots = (len(samples), max(*counts, 1))

    images = np.zeros((len(samples), height, width, 3), samples[0].image.dtype)
    boxes, classes = np.zeros((*slots, 4), np.float32), np.zeros(slots, np.int64)
    for row, (sample, (h, w), count) in enumerate(zip(samples, sizes, counts, strict=True)):
        images[row, :h, :w] = sample.image
        boxes[row, :count], classes[row, :count] = sample.boxes, sample.classes
    return Batch(
        images=torch.from_numpy(images),
        sizes=torch.from_numpy(sizes),
        boxes=torch.from_numpy(boxes),
        classes=torch.from_numpy(classes),
        counts=torch.tensor(counts),
        is_pseudo=torch.tensor([sample.is_pseudo for sample in samples]),
        localizes=torch.tensor([sample.localizes for sample in samples]),
        outlines=Outlines.pack([sample.edges for sample in samples], slots[1]),
    )
