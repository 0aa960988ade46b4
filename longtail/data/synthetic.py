"""A generated long-tailed dataset: scenes of coloured shapes, and images of one shape each."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from longtail.drawing import encode_image


def _ring(corners: int, inner: float = 1.0, turn: float = 0.0) -> np.ndarray:
    """A regular polygon in the unit circle. Every other corner is at the radius `inner`."""
    angles = 2 * np.pi * (np.arange(corners) + turn) / corners
    return np.stack([np.sin(angles), -np.cos(angles)], 1) * np.resize([1, inner], corners)[:, None]


_SHAPES = {
    "disc": _ring(20),
    "square": _ring(4, turn=0.5),
    "triangle": _ring(3),
    "star": _ring(10, 0.5),
}
_COLORS = {"red": (50, 50, 220), "green": (70, 190, 60), "blue": (225, 120, 40)}  # BGR
CLASSES = [
    *("red disc", "green square", "blue triangle", "red star"),
    *("green disc", "blue square", "red triangle", "green star"),
    *("blue disc", "red square", "green triangle", "blue star"),
]
_TRAINING_SHARES = np.array([150, 110, 80, 60, 18, 12, 8, 6, 1, 0.8, 0.6, 0.5])


def write_dataset(
    folder: Path, train: int, val: int, per_class: int, side: int = 96, seed: int = 0
) -> list[str]:
    """Writes `dataset_files` to a scratch folder, and returns their config overrides."""
    for name, content in dataset_files(train, val, per_class, side, seed):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return dataset_overrides(folder)


def dataset_files(
    train: int, val: int, per_class: int, side: int = 96, seed: int = 0
) -> Iterator[tuple[str, bytes]]:
    """The names and content of train.json, val.json, images/* and object_centric/*/*.

    Training scenes are long-tailed, and validation scenes are balanced.
    """
    rng = np.random.default_rng(seed)
    yield from _scenes("train", train, _TRAINING_SHARES, side, rng)
    yield from _scenes("val", val, np.ones(len(CLASSES)), side, rng)
    for name in CLASSES:
        for number in range(per_class):
            image, _ = object_centric_image(name, side, rng)
            yield f"object_centric/{name}/{number}.jpg", encode_image(image)


def dataset_overrides(folder: Path) -> list[str]:
    return [
        *("DATASETS.TRAIN", str(folder / "train.json")),
        *("DATASETS.TEST", str(folder / "val.json")),
        *("DATASETS.IMAGE_ROOT", str(folder / "images")),
        *("DATASETS.OBJECT_CENTRIC", str(folder / "object_centric")),
    ]


def object_centric_image(
    name: str, side: int, rng: np.random.Generator, extent: tuple[float, float] = (0.7, 0.95)
) -> tuple[np.ndarray, np.ndarray]:
    """An image of one object that spans `extent` of it, and the object's box."""
    image = _background(side, round(side * rng.uniform(0.85, 1.2)), rng)
    size = np.array(image.shape[1::-1]) * rng.uniform(*extent)
    corner = rng.uniform(0, image.shape[1::-1] - size)
    _draw(image, name, corner, size, rng)
    return image, np.concatenate([corner, corner + size])


def _scenes(
    split: str, count: int, shares: np.ndarray, side: int, rng: np.random.Generator
) -> Iterator[tuple[str, bytes]]:
    # Each image is a grid of six cells, of which half hold an object. Every class occurs.
    quota = np.ceil(3 * count * shares / shares.sum()).astype(int)
    cells = np.full(6 * count + quota.sum(), -1)
    cells[: quota.sum()] = np.repeat(np.arange(len(CLASSES)), quota)
    cells = rng.permutation(cells[: 6 * count]).reshape(count, 2, 3)

    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, grid in enumerate(cells, 1):
        image, cell = _background(side, side * 4 // 3, rng), np.array([side * 4 / 9, side / 2])
        for row, column in np.argwhere(grid >= 0):
            size = cell.min() * rng.uniform(0.5, 0.9) * rng.uniform(0.9, 1.1, 2)
            corner = cell * (column, row) + rng.uniform(0, cell - size)
            outline = _draw(image, CLASSES[grid[row, column]], corner, size, rng)
            annotation: dict[str, Any] = {"id": len(annotations) + 1, "image_id": number}
            annotations.append(annotation)
            annotation["category_id"] = int(grid[row, column]) + 1
            annotation["bbox"] = np.concatenate([corner, size]).round(2).tolist()
            annotation["segmentation"] = [outline.round(2).ravel().tolist()]
            annotation |= {"area": round(cv2.contourArea(outline), 2), "iscrowd": 0}
        name, (height, width) = f"{split}_{number:05d}.jpg", image.shape[:2]
        images.append({"id": number, "file_name": name, "height": height, "width": width})
        yield f"images/{name}", encode_image(image)
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    yield f"{split}.json", json.dumps(content).encode()


def _background(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    clouds = rng.uniform(140, 240, (4, 4, 1)) + rng.uniform(-12, 12, (4, 4, 3))
    return cv2.resize(clouds.astype(np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)


def _draw(
    image: np.ndarray, name: str, corner: np.ndarray, size: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    color, shape = name.split()
    points = _SHAPES[shape] - _SHAPES[shape].min(0)
    outline = (corner + points / points.max(0) * size).astype(np.float32)
    shade = (_COLORS[color] + rng.uniform(-30, 30, 3)).tolist()
    cv2.fillPoly(image, [np.rint((outline - 0.5) * 16).astype(np.int32)], shade, cv2.LINE_AA, 4)
    return outline
