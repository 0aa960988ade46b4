"""LabelMe: one JSON file for each image, or the XML of the older web tool, which CVAT exports."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import cv2
import hotcoco
import msgspec
import numpy as np

from longtail.data.formats.base import DATASET_FORMAT_REGISTRY, Records, Split
from longtail.data.formats.label_files import (
    image_name,
    label_file_splits,
    read_xml,
    xml_class_name,
    xml_numbers,
    xml_size,
)
from longtail.data.formats.listing import Listing
from longtail.data.images import MAX_PIXELS, Size
from longtail.data.records import RunLengths, read_json
from longtail.data.segmentation import as_rle

JSON_PATTERN = rb'"(?:shapes|imagePath)"\s*:'
_NOT_CLASSES = ("__ignore__", "_background_")
_CIRCLE_POINTS = 64


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: bytes | None = None  # a PNG of the box that `points` span


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_height: int | None = None
    image_width: int | None = None


@DATASET_FORMAT_REGISTRY.register()
def labelme(listing: Listing) -> list[Split]:
    if labels := listing.label_files(".json", JSON_PATTERN):
        return label_file_splits(listing, listing.by_split(labels), _read_json)
    labels = listing.label_files(".xml", rb"<imagesize>")
    return label_file_splits(listing, listing.by_split(labels), _read_xml)


def _read_json(label: str, listing: Listing, records: Records) -> None:
    file = read_json(Path(label), _File, "a LabelMe file")
    size = file.image_height or 0, file.image_width or 0
    records.add_image(image_name(label, file.image_path, listing), size)
    _add_shapes(file.shapes, size, records)


def _read_xml(label: str, listing: Listing, records: Records) -> None:
    root, shapes = read_xml(label), []
    size = xml_size(root.find("imagesize"), "nrows", "ncols")
    records.add_image(image_name(label, root.findtext("filename"), listing), size)
    for element in root.findall("object"):
        if element.findtext("deleted", "").strip() == "1":
            continue
        points: Any = [xml_numbers(point, "x", "y") for point in element.findall("polygon/pt")]
        kind = "rectangle" if element.findtext("type") == "bounding_box" else "polygon"
        if (box := element.find("segm/box")) is not None:
            kind, points = "rectangle", [xml_numbers(box, f"x{e}", f"y{e}") for e in ("min", "max")]
            records.repairs["masks in separate files, whose boxes are kept"] += 1
        shapes.append(_Shape(xml_class_name(element), points, kind))
    _add_shapes(shapes, size or (0, 0), records)


def _add_shapes(shapes: list[_Shape], size: Size, records: Records) -> None:
    """Shapes that share a label and a group are the parts of one object."""
    objects = defaultdict(list)
    for number, shape in enumerate(shapes):
        is_line = shape.shape_type in ("point", "points", "line", "linestrip")
        if is_line or len(shape.points) < 2:
            records.repairs["points and lines, left out"] += 1
        elif shape.label in _NOT_CLASSES:
            records.repairs["regions marked as ignored or as background, left out"] += 1
        else:
            group = number if shape.group_id is None else str(shape.group_id)
            objects[str(shape.label), group].append(shape)
    for (name, _), parts in objects.items():
        outlines = [_outline(part) for part in parts]
        points = np.concatenate(outlines)
        polygons = [
            outline.ravel().tolist()
            for part, outline in zip(parts, outlines, strict=True)
            if part.shape_type not in ("rectangle", "mask") and len(outline) >= 3
        ]
        if painted := [_painted(part, size) for part in parts if part.mask]:
            merged = hotcoco.mask.merge(painted + ([as_rle(polygons, *size)] if polygons else []))
            records.add_object(name, mask=RunLengths(size, bytes(merged["counts"]).decode()))
        else:
            records.add_object(name, [*points.min(0).tolist(), *points.max(0).tolist()], polygons)


def _outline(shape: _Shape) -> np.ndarray:
    if shape.shape_type != "circle":
        return np.array(shape.points)
    centre, rim = shape.points[:2]
    angles = np.linspace(0, 2 * np.pi, _CIRCLE_POINTS, endpoint=False)
    return centre + math.dist(centre, rim) * np.column_stack([np.cos(angles), np.sin(angles)])


def _painted(shape: _Shape, size: Size) -> Any:
    patch = cv2.imdecode(np.frombuffer(shape.mask or b"", np.uint8), cv2.IMREAD_GRAYSCALE)
    if patch is None or min(size) <= 0 or math.prod(size) > MAX_PIXELS:
        raise ValueError("a mask is damaged, or imageHeight and imageWidth are wrong")
    x, y = np.rint(np.min(shape.points, 0))
    whole = cv2.warpAffine(patch, np.array([[1, 0, x], [0, 1, y]]), size[::-1])
    return hotcoco.mask.encode(np.asfortranarray(whole > 0, np.uint8))
