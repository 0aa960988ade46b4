"""Mosaics as files, for use in other frameworks."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch

from longtail.console import Progress
from longtail.data.cache import load_store
from longtail.data.coco_file import CocoFile, read_header
from longtail.data.datasets import load_dataset
from longtail.data.formats import split_name
from longtail.data.images import Size, SkippedImages
from longtail.data.object_centric import class_folders, find_object_centric
from longtail.data.stream import Stream
from longtail.data.transforms import Pipeline, ResizeShortestEdge
from longtail.data.workers import load_ahead
from longtail.drawing import contact_sheet, decode_own_jpeg, draw_labels, encode_image
from longtail.errors import UserError
from longtail.mosaicos.mosaic import Mosaics
from longtail.mosaicos.tiles import FixedTiles, LabelledTiles, Tiles, fixed_boxes
from longtail.outputs import Outputs
from longtail.structures.classes import Category

logger = logging.getLogger(__name__)

_DESCRIPTION = "Mosaics of object-centric"


def open_tiles(
    sources: Sequence[str], annotations: Path | None, boxes: str, crop: float
) -> tuple[Tiles, list[Category], np.ndarray]:
    """Returns the tiles, their categories and their images' paths.

    With no `annotations`, the classes are the pseudo-label file's, or the folders' names.
    """
    if not 0 < crop <= 1:
        raise UserError(f"--crop must be above 0 and at most 1, not {crop}.")
    categories = load_store(split_name(annotations, "train")).categories if annotations else []
    if len(sources) == 1 and (sources[0].endswith(".json") or os.path.isfile(sources[0])):
        dataset = load_dataset(sources[0])
        categories = categories or dataset.store.categories
        tiles = LabelledTiles(dataset, [category.name for category in categories])
        return tiles, categories, dataset.paths
    folders = sorted({name for source in sources for name in class_folders(Path(source))})
    categories = categories or [Category(n, name) for n, name in enumerate(folders, 1)]
    images = find_object_centric(sources, categories)
    logger.info(images.coverage([category.name for category in categories]))
    return FixedTiles(images, fixed_boxes(boxes, crop)), categories, images.paths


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
    inputs: Sequence[str | bytes | Path] = (),
) -> int:
    """Writes images/, annotations.json and preview.jpg. Returns the number of mosaics.

    `inputs` are the files that the tiles and the categories were read from.
    """
    stream, names = mosaic_stream(tiles, grid, same_class, side, seed), [c.name for c in categories]
    count = count or len(stream.locate(0)[0].entries)
    annotations, preview = folder / "annotations.json", folder / "preview.jpg"
    outputs = Outputs(folder, "mosaic", inputs, durable=False)
    if not outputs.has_record(annotations):
        outputs.adopt(_earlier_mosaics(annotations, preview))
    outputs.check([annotations, preview, *(folder / _file_name(n) for n in range(count))])

    info = {"description": f"{_DESCRIPTION} images. The boxes are pseudo-labels."}
    file = CocoFile([category.id for category in categories], names, info)
    progress, skipped = Progress("Stitching", count), SkippedImages()
    stitch, workers = partial(_stitch, stream), os.cpu_count() or 1
    with closing(load_ahead(stitch, range(count), workers, torch.device("cpu"))) as mosaics:
        for position, (jpeg, size, boxes, classes, broken) in enumerate(mosaics):
            outputs.write_bytes(folder / _file_name(position), jpeg)
            file.add(_file_name(position), size, boxes, classes.tolist())
            skipped.report(broken)
            progress.advance()
    sheet = contact_sheet(previews(stream, names, min(count, 12)), 4)
    outputs.write_bytes(preview, encode_image(sheet))
    file.write(outputs, annotations)
    outputs.remove_stale()
    return count


def _file_name(position: int) -> str:
    return f"images/{position + 1:07d}.jpg"


def _stitch(
    stream: Stream, position: int
) -> tuple[bytes, Size, np.ndarray, np.ndarray, dict[str, str]]:
    broken: dict[str, str] = {}
    sample = stream.sample(position, broken)
    height, width, _ = sample.image.shape
    return encode_image(sample.image), (height, width), sample.boxes, sample.classes, broken


def _earlier_mosaics(annotations: Path, preview: Path) -> Iterator[Path]:
    """Recognises output that has no manifest, by its content."""
    header = read_header(annotations)
    if not header or not str(header["info"]["description"]).startswith(_DESCRIPTION):
        return
    yield annotations
    for position, record in enumerate(header["images"]):
        path = annotations.parent / _file_name(position)
        image = decode_own_jpeg(path)
        if image is not None and image.shape[:2] == (record["height"], record["width"]):
            yield path
    sheet = decode_own_jpeg(preview)
    if sheet is not None and sheet[:4].mean() > 250:  # its white margin
        yield preview
