"""An object's mask, from the JSON it was saved as."""

from typing import Any

import hotcoco
import msgspec
import numpy as np

from longtail.data.records import RunLengths, Segmentation

MAX_POLYGON_POINTS = 100_000
_MAX_BYTES = 64 * MAX_POLYGON_POINTS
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
