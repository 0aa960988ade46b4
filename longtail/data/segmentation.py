"""An object's mask, from the JSON it was saved as."""

import re
from itertools import chain
from typing import Any

import hotcoco
import msgspec
import numpy as np

from longtail.data.records import RunLengths, Segmentation, as_raw

MAX_POLYGON_POINTS = 100_000
_MAX_BYTES = 64 * MAX_POLYGON_POINTS
_EMPTY = rb'(?:[\s\[\]{}",]|null)*'
_decode = msgspec.json.Decoder(Segmentation, strict=False).decode


def parse_mask(text: Any) -> Segmentation:
    """Polygons, run lengths, or None. Polygons of under three points are left out.

    Raises ValueError if the buffer `text` holds something else.
    """
    if len(text) > _MAX_BYTES:
        raise ValueError(f"it takes over {_MAX_BYTES:,} bytes")
    try:
        mask = _decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(f"it is neither a list of polygons nor run lengths ({error})") from error
    if not isinstance(mask, list):
        return mask
    if len(text) > MAX_POLYGON_POINTS and sum(map(len, mask)) > 2 * MAX_POLYGON_POINTS:
        raise ValueError(f"it has over {MAX_POLYGON_POINTS:,} points")
    return [polygon for polygon in mask if len(polygon) >= 6 and len(polygon) % 2 == 0] or None


def is_one_polygon(text: Any) -> bool:
    """Whether valid JSON is a list of one good polygon, judged without parsing its numbers.

    That is nearly every mask, and parsing would take a third of the time to read LVIS.
    """
    if len(text) > MAX_POLYGON_POINTS:
        return False
    rest = bytes(text).translate(None, b"0123456789.- \t\r\n")
    commas = len(rest) - len(b"[[]]")
    return commas >= 5 and commas % 2 == 1 and rest == b"[[" + b"," * commas + b"]]"


def has_numbers(text: Any) -> bool:
    """Whether the JSON in the buffer `text` is more than null, "" or empty brackets."""
    return re.search(rb"[0-9]", text) is not None


def respelled_mask(text: Any) -> msgspec.Raw:
    """COCO's spelling of a mask that a tool wrote in another way, or else `text` itself."""
    if len(text) > _MAX_BYTES:
        return text
    if re.fullmatch(_EMPTY, text):
        return as_raw(None)
    mask = msgspec.json.decode(text)
    if not isinstance(mask, list):
        return text
    if len(mask) == 1 and isinstance(mask[0], dict):  # run lengths, as frPyObjects returns them
        return as_raw(mask[0])
    if _are_points(mask) or not isinstance(mask[0], list):  # one polygon, not in a list
        mask = [mask]
    polygons = [list(chain(*part)) if _are_points(part) else part for part in mask]
    return as_raw([part for part in polygons if not (isinstance(part, list) and None in part)])


def _are_points(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(point, list) and len(point) == 2 and not isinstance(point[0], list)
        for point in value
    )


def as_rle(mask: list[list[float]] | RunLengths, height: int, width: int) -> Any:
    """The mask as the dict that hotcoco's and pycocotools' mask functions take."""
    if isinstance(mask, list):
        return hotcoco.mask.merge(hotcoco.mask.fr_py_objects(mask, height, width))
    rle: Any = {"size": list(mask.size), "counts": mask.counts}
    return rle if isinstance(mask.counts, str) else hotcoco.mask.fr_py_objects(rle, *mask.size)


def measure(mask: list[list[float]] | RunLengths) -> tuple[tuple[float, ...], float]:
    """The mask's box, as x, y, width, height, and its area."""
    if isinstance(mask, RunLengths):
        rle = as_rle(mask, *mask.size)
        return tuple(hotcoco.mask.to_bbox(rle).tolist()), float(hotcoco.mask.area(rle))
    polygons = [np.reshape(polygon, (-1, 2)) for polygon in mask]
    low, high = np.concatenate(polygons).min(0), np.concatenate(polygons).max(0)
    area = sum(
        abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in map(np.transpose, polygons)
    )
    return (*low.tolist(), *(high - low).tolist()), float(area)
