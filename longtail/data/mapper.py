"""From an image or a few tiles to a sample: decoding, resizing and flipping."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import hotcoco
import numpy as np

from longtail.data.datasets import Dataset, ImageFiles
from longtail.data.images import fit, resize
from longtail.data.records import Segmentation
from longtail.data.segmentation import as_rle
from longtail.mosaicos.mosaic import Mosaic, Tile
from longtail.ops.outlines import NO_EDGES, bitmap_edges, polygon_edges
from longtail.structures.batch import Sample


@dataclass(frozen=True)
class Mapper:
    longest_side: int
    rgb: bool
    flip_axis: str = "horizontal"
    with_masks: bool = False

    def plain(self, pictures: ImageFiles, side: int, image: int, zoom: float = 1) -> Sample:
        """A picture with its short side at `side`, and then enlarged by `zoom`."""
        size = fit(pictures.sizes[image], side, self.longest_side)
        height, width = np.ceil(size * zoom).astype(int).tolist()
        return Sample(self.colours(pictures.picture(image).pixels((height, width))))

    def scene(
        self, dataset: Dataset, labels: np.ndarray, side: int, image: int, zoom: float = 1
    ) -> Sample:
        """The same with its objects. `labels` has each object's class, or -1 to leave it out."""
        objects, boxes = dataset.store.labelled(image, labels)
        pixels = self.plain(dataset, side, image, zoom).image
        height, width = size = pixels.shape[:2]
        scale = np.tile((size / dataset.sizes[image])[::-1], 2)
        boxes = (boxes * scale).clip(0, [width, height] * 2)
        edges = []
        if self.with_masks:
            edge_scale = np.append(scale, 1).astype(np.float32)
            edges = [mask_edges(dataset.store.mask(i)) * edge_scale for i in objects]
        return _without_empty_boxes(Sample(pixels, boxes, labels[objects], edges))

    def mosaic(self, tiles: Sequence[Tile], columns: int, side: int) -> Sample:
        mosaic = Mosaic(tiles, columns)
        size = np.rint(fit(mosaic.size, side, self.longest_side)).astype(int)
        pixels, boxes, classes = mosaic.draw(*size)
        return _without_empty_boxes(Sample(self.colours(pixels), boxes, classes, is_pseudo=True))

    def colours(self, bgr: np.ndarray) -> np.ndarray:
        return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB, dst=bgr) if self.rgb else bgr

    def flip(self, sample: Sample) -> Sample:
        if self.flip_axis == "none":
            return sample
        axis = ("horizontal", "vertical").index(self.flip_axis)
        extent, columns = sample.image.shape[1 - axis], slice(axis, 4, 2)
        boxes, edges = sample.boxes.copy(), [part.copy() for part in sample.edges]
        boxes[:, columns] = extent - boxes[:, columns][:, ::-1]
        for part in edges:
            part[:, columns] = extent - part[:, columns]
        return sample._replace(image=cv2.flip(sample.image, 1 - axis), boxes=boxes, edges=edges)


def shrunk(mosaic: Sample, room: np.ndarray) -> Sample:
    """Scaled down, if it must be, to fit the height and width of `room`."""
    before = np.array(mosaic.image.shape[:2])
    size = np.rint(before * (room / before).min(initial=1)).astype(int).clip(1)
    boxes = mosaic.boxes * np.tile((size / before)[::-1], 2)
    return mosaic._replace(image=resize(mosaic.image, tuple(size.tolist())), boxes=boxes)


def mask_edges(mask: Segmentation) -> np.ndarray:
    if mask is None:
        return NO_EDGES
    if isinstance(mask, list):
        return polygon_edges(mask)
    rle = as_rle(mask, *mask.size)
    x, y, width, height = hotcoco.mask.to_bbox(rle).astype(int)
    window = hotcoco.mask.decode(rle)[y : y + height, x : x + width]
    return bitmap_edges(window) + np.array([x, y, x, y, 0], np.float32)


def _without_empty_boxes(sample: Sample) -> Sample:
    return sample.only((sample.boxes[:, 2:] - sample.boxes[:, :2] > 1e-3).all(1))
