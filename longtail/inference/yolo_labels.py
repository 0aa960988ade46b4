"""Predictions as a YOLO dataset, to correct in an annotation tool and train on."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import hotcoco
import numpy as np
import yaml

from longtail.data.images import Size
from longtail.structures.predictions import Predictions


def class_files(names: Sequence[str]) -> dict[str, bytes]:
    """The files that name the classes: Ultralytics' data.yaml, and labelImg's classes.txt."""
    data = {"train": "images", "names": dict(enumerate(names))}
    text = "# Model-labelled by longtail.\n" + yaml.safe_dump(
        data, sort_keys=False, allow_unicode=True
    )
    lines = "".join(" ".join(name.splitlines()) + "\n" for name in names)
    return {"data.yaml": text.encode(), "classes.txt": lines.encode()}


def label_path(dataset: Path, image: Path) -> Path:
    """Where the labels of `image`, which is in the dataset's images/, belong."""
    return dataset / "labels" / image.relative_to(dataset / "images").with_suffix(".txt")


def label_text(found: Predictions, size: Size, as_polygons: bool) -> bytes:
    """One line a detection: its class, then a box or a polygon as fractions of the image."""
    shapes = _polygons(found) if as_polygons else _boxes(found)
    lines = (
        " ".join([str(label), *(f"{value:.6f}" for value in (points / size[::-1]).ravel())])
        for label, points in zip(found.category.tolist(), shapes, strict=True)
    )
    return "".join(f"{line}\n" for line in lines).encode()


def _boxes(found: Predictions) -> Iterator[np.ndarray]:
    """Each box's centre, and its width and height."""
    for corner, sides in found.boxes.reshape(-1, 2, 2):
        yield np.stack([corner + sides / 2, sides])


def _polygons(found: Predictions) -> Iterator[np.ndarray]:
    """Each mask's outline. YOLO has one polygon an object, so lines of no width join its parts."""
    for mask, (x1, y1, x2, y2) in zip(found.masks or (), found.corners, strict=True):
        bitmap = np.ascontiguousarray(hotcoco.mask.decode(mask))
        contours = cv2.findContours(bitmap, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        parts = [cv2.approxPolyDP(contour, 0.7, True)[:, 0] + 0.5 for contour in contours]
        parts = [part for part in parts if len(part) > 2]
        if len(parts) > 1:
            yield np.concatenate([[*part, part[0], parts[0][0]] for part in parts])
        else:  # an empty mask is given its box
            yield parts[0] if parts else np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])
