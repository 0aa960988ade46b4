"""Recognising `predict`'s output by its content, where it has no manifest."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from longtail.data.coco_file import read_header
from longtail.data.images import BrokenImage, ImageFile
from longtail.data.records import read_json
from longtail.drawing import caption_size, class_color, decode_own_jpeg, encode_image

DESCRIPTION = "Model-labelled detections"


def earlier_predictions(path: Path) -> Iterator[Path]:
    """`path` if it is a predictions.json as `predict` wrote it, and then its drawings."""
    header = read_header(path)
    if not header or header["info"].get("description") != DESCRIPTION:
        return
    yield path
    labels = {category["id"]: label for label, category in enumerate(header["categories"])}
    records = read_json(path, dict[str, Any], "predict's output")["annotations"]
    best = {record["image_id"]: record for record in reversed(records)}
    for image in header["images"]:
        name = image["file_name"]
        file = path.parent / "pictures" / (name if name.endswith(".jpg") else f"{name}.jpg")
        drawing = decode_own_jpeg(file)
        if drawing is None:
            continue
        record, has_caption = best.get(image["id"]), False
        if record:
            top = record["bbox"][1] * len(drawing) / image["height"]
            has_caption = _has_caption(drawing, top, labels[record["category_id"]])
        if has_caption or _is_blank_drawing(
            file, drawing, Path(header["info"]["image_root"], name)
        ):
            yield file


def _has_caption(drawing: np.ndarray, top: float, label: int) -> bool:
    """Whether a caption in the class's colour stands on a box whose upper edge is at `top`."""
    size = caption_size(drawing)
    band = drawing[max(round(top) - size - 3, 0) :][: size + 3].astype(int)
    return bool((np.abs(band - class_color(label)).max(2) < 24).sum() > size**2)


def _is_blank_drawing(file: Path, drawing: np.ndarray, source: Path) -> bool:
    """Whether `file` is `source` encoded again, as it is when nothing reached the threshold."""
    try:
        pixels = ImageFile.open(str(source)).pixels((drawing.shape[0], drawing.shape[1]))
    except BrokenImage:
        return False
    return not file.samefile(source) and file.read_bytes() == encode_image(pixels)
