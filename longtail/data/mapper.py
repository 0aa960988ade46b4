"""From an image file and its annotations to a sample of a given size."""

from dataclasses import dataclass

import cv2
import numpy as np

from longtail.data.datasets import Dataset, ImageFiles
from longtail.data.images import ImageFile, Size, fit
from longtail.data.outlines import mask_edges
from longtail.structures.batch import Sample


@dataclass(frozen=True)
class Mapper:
    """Makes samples for inference, whose only transform is a resize."""

    longest_side: int
    rgb: bool

    def plain(self, images: ImageFiles, side: int, image: int) -> Sample:
        """An image with its short side at `side`."""
        size = as_size(fit(images.sizes[image], side, self.longest_side))
        return Sample(self.colours(images.open(image).pixels(size)))

    def scene(self, dataset: Dataset, labels: np.ndarray, side: int, image: int) -> Sample:
        """The same with its boxes. `labels` has each object's class, or -1 to leave it out."""
        pixels = self.plain(dataset, side, image).image
        scene = SceneFile(dataset, labels, image, as_size(pixels.shape[:2]))
        return Sample(pixels, scene.boxes, scene.classes)

    def colours(self, bgr: np.ndarray) -> np.ndarray:
        return in_channel_order(bgr, self.rgb)


class SceneFile:
    """An annotated image scaled to `size`. Its pixels and masks are read only when asked for."""

    def __init__(
        self, dataset: Dataset, labels: np.ndarray, image: int, size: Size, rgb: bool = False
    ) -> None:
        self.dataset, self.image, self.size, self.rgb = dataset, image, size, rgb
        objects, boxes = dataset.store.labelled(image, labels)
        scale = np.tile((size / dataset.sizes[image])[::-1], 2)
        boxes = (boxes * scale).clip(0, size[::-1] * 2)
        keep = has_area(boxes)
        self._objects, self._edge_scale = objects[keep], np.append(scale, 1).astype(np.float32)
        self.boxes, self.classes = boxes[keep], labels[self._objects]

    def edges(self, index: int) -> np.ndarray:
        """The outline of the object whose box is `boxes[index]`."""
        return mask_edges(self.dataset.store.mask(self._objects[index])) * self._edge_scale

    def sample(self, with_masks: bool) -> Sample:
        pixels = in_channel_order(self._open().pixels(self.size), self.rgb)
        edges = [self.edges(index) for index in range(len(self.boxes))] if with_masks else []
        return Sample(pixels, self.boxes, self.classes, edges)

    def region(self, left: int, top: int, right: int, bottom: int) -> np.ndarray:
        """Exactly the pixels that the whole sample has there."""
        file = self._open()
        if self.size[0] > file.size[0]:
            pixels = _enlarge_corner(file.pixels(), self.size, bottom, right)
        else:
            pixels = file.pixels(self.size)
        return in_channel_order(pixels[top:bottom, left:right].copy(), self.rgb)

    def _open(self) -> ImageFile:
        return self.dataset.open(self.image)


def _enlarge_corner(image: np.ndarray, size: Size, bottom: int, right: int) -> np.ndarray:
    """`image` resized to `size`, of which only the part above and left of a point is wanted.

    Leaving out the rest changes no pixel, whereas cutting the top or left would shift the grid.
    """
    scale_y, scale_x = size[0] / image.shape[0], size[1] / image.shape[1]
    corner = image[: int(bottom / scale_y) + 3, : int(right / scale_x) + 3]
    enlarged = cv2.resize(corner, None, fx=scale_x, fy=scale_y)
    # Where rounding leaves the corner's size as it is, OpenCV only copies it.
    return cv2.resize(image, size[::-1]) if enlarged.shape == corner.shape else enlarged


def in_channel_order(bgr: np.ndarray, rgb: bool) -> np.ndarray:
    """Converts in place."""
    return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB, dst=bgr) if rgb else bgr


def has_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2] > 1e-3).all(1)


def as_size(size: np.ndarray | tuple[int, ...]) -> Size:
    return round(size[0]), round(size[1])
