"""Mosaics as files, for use in other frameworks."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch

from longtail.console import Progress
from longtail.data.cache import load_store
from longtail.data.coco_file import CocoFile
from longtail.data.datasets import is_annotation_file, load_dataset
from longtail.data.images import Size, SkippedImages
from longtail.data.loader import load_ahead
from longtail.data.stream import Stream
from longtail.data.transforms import Pipeline, ResizeShortestEdge
from longtail.drawing import contact_sheet, draw_labels, save_image
from longtail.errors import UserError
from longtail.mosaicos.mosaic import Mosaics
from longtail.mosaicos.object_centric import ObjectCentric, class_folders, find_object_centric
from longtail.mosaicos.tiles import Tiles, choose_tiles
from longtail.structures.classes import Category

logger = logging.getLogger(__name__)


def open_tiles(
    sources: Sequence[str], annotations: Path | None, boxes: str, crop: float
) -> tuple[Tiles, list[Category]]:
    """With no `annotations`, the classes are the pseudo-label file's, or the folders' names."""
    if not 0 < crop <= 1:
        raise UserError(f"--crop must be above 0 and at most 1, not {crop}.")
    categories = load_store(annotations).categories if annotations else []
    if len(sources) == 1 and is_annotation_file(sources[0]):
        boxes, categories = sources[0], categories or load_dataset(sources[0]).store.categories
    else:
        folders = sorted({name for source in sources for name in class_folders(Path(source))})
        categories = categories or [Category(n, name) for n, name in enumerate(folders, 1)]
    names = [category.name for category in categories]

    def find_images() -> ObjectCentric:
        images = find_object_centric(sources, categories)
        logger.info(images.coverage(names))
        return images

    return choose_tiles(boxes, crop, names, find_images), categories


def mosaic_stream(
    tiles: Tiles, grid: tuple[int, int], same_class: bool, side: int, seed: int
) -> Stream:
    """Training's mosaics, but in BGR, unflipped and of any length."""
    source, resize = Mosaics(tiles, grid, same_class), ResizeShortestEdge([side], 2**14)
    return Stream(source, source.epoch, Pipeline([resize]), seed=[seed])


def previews(stream: Stream, names: Sequence[str], count: int, side: int = 400) -> list[np.ndarray]:
    samples = (stream.sample(position, {}) for position in range(count))
    return [draw_labels(s.image, s.boxes, s.classes.tolist(), names, side) for s in samples]


def write_mosaics(
    tiles: Tiles,
    categories: Sequence[Category],
    folder: Path,
    *,
    grid: tuple[int, int],
    same_class: bool,
    side: int,
    seed: int,
    count: int | None,
) -> int:
    """Writes images/, annotations.json and preview.jpg. Returns the number of mosaics."""
    stream, names = mosaic_stream(tiles, grid, same_class, side, seed), [c.name for c in categories]
    count = count or len(stream.locate(0)[0].entries)
    info = {"description": "Mosaics of object-centric pictures. The boxes are pseudo-labels."}
    file = CocoFile([category.id for category in categories], names, info)
    progress, skipped = Progress("Stitching", count), SkippedImages()
    stitch, workers = partial(_stitch, stream, folder), os.cpu_count() or 1
    with closing(load_ahead(stitch, range(count), workers, torch.device("cpu"))) as mosaics:
        for name, size, boxes, classes, broken in mosaics:
            file.add(name, size, boxes, classes.tolist())
            skipped.report(broken)
            progress.advance()
    file.write(folder / "annotations.json")
    save_image(folder / "preview.jpg", contact_sheet(previews(stream, names, min(count, 12)), 4))
    return count


def _stitch(
    stream: Stream, folder: Path, position: int
) -> tuple[str, Size, np.ndarray, np.ndarray, dict[str, str]]:
    broken: dict[str, str] = {}
    sample, name = stream.sample(position, broken), f"images/{position + 1:07d}.jpg"
    save_image(folder / name, sample.image)
    height, width, _ = sample.image.shape
    return name, (height, width), sample.boxes, sample.classes, broken
