"""Detecting in a user's pictures, and saving the result as a file and as drawings."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import hotcoco
import numpy as np

from longtail.data.coco_file import CocoFile
from longtail.data.datasets import ImageFiles, usable_images
from longtail.data.images import is_image_name
from longtail.drawing import class_colour, draw, save_image
from longtail.errors import UserError
from longtail.evaluation.found import Found
from longtail.inference.batched import consume_beside, detect_all
from longtail.inference.detector import Detector

logger = logging.getLogger(__name__)

_DRAWN_SIDES = (480, 1600)  # the long side: enough for captions, and not too much to draw fast


def find_inputs(inputs: Sequence[str], output: Path) -> list[Path]:
    """The files named, and the pictures in the folders and matching the patterns, each once."""
    drawings, found = output.resolve() / "pictures", []
    for text in inputs:
        path = Path(text).expanduser()
        inner = (file for file in _matches(path) if not file.resolve().is_relative_to(drawings))
        pictures = [path] if path.is_file() else sorted(inner)
        if not pictures:
            raise UserError(f"There are no pictures at {text}.")
        found += [Path(os.path.abspath(picture)) for picture in pictures]
    return list(dict.fromkeys(found))


def _matches(pattern: Path) -> Iterator[Path]:
    names = [pattern] if pattern.exists() else glob.glob(str(pattern), recursive=True)
    for path in map(Path, names):
        files = path.rglob("*") if path.is_dir() else [path]
        yield from (file for file in files if is_image_name(file.name))


def predict(
    detector: Detector, paths: Sequence[Path], output: Path, threshold: float | None
) -> int:
    """Writes predictions.json, and unless `threshold` is None, drawings in pictures/.

    Returns how many of the pictures could not be read.
    """
    pictures, usable = usable_images("the pictures", np.array(list(map(os.fsencode, paths))))
    root = Path(os.path.commonpath([path.parent for path in paths]))
    names = [paths[row].relative_to(root) for row in usable]
    info = {"description": "Model-labelled detections", "image_root": str(root)}
    file = CocoFile(detector.classes.ids, detector.class_names, info)

    def keep(found: Found) -> None:
        for image in found.batch:
            own, size = found.of(image), pictures.sizes[image].tolist()
            columns = {"score": own.scores.astype(float).round(6).tolist()}
            if own.masks is not None:
                columns["segmentation"] = [{"size": size, "counts": mask} for mask in own.masks]
            file.add(names[image].as_posix(), size, own.boxes, own.classes.tolist(), **columns)
            if threshold is not None:
                drawing = draw_found(pictures, image, own, detector.class_names, threshold)
                suffix = "" if names[image].suffix == ".jpg" else ".jpg"
                save_image(output / "pictures" / f"{names[image]}{suffix}", drawing)

    consume_beside(detect_all(detector.model, detector.cfg, pictures), keep)
    file.write(output / "predictions.json")
    logger.info(f"{output} has the predictions for {len(pictures):,} pictures.")
    return len(paths) - len(pictures)


def draw_found(
    pictures: ImageFiles, image: int, found: Found, names: Sequence[str], threshold: float
) -> np.ndarray:
    size, rows = pictures.sizes[image], np.flatnonzero(found.scores >= threshold)
    scale = np.clip(size.max(), *_DRAWN_SIDES) / size.max()
    height, width = np.rint(size * scale).astype(int).clip(1).tolist()
    masks = [found.masks[row] for row in rows] if found.masks else []
    return draw(
        pictures.picture(image).pixels((height, width)),
        found.boxes[rows] * scale,
        [class_colour(label) for label in found.classes[rows]],
        [f"{names[found.classes[row]]} {found.scores[row]:.2f}" for row in rows],
        (hotcoco.mask.decode({"size": size.tolist(), "counts": mask}) for mask in masks),
    )
