"""Repairs to records that have only one sensible reading. Each is counted."""

import math
import posixpath
from collections import Counter, defaultdict
from typing import Any

import hotcoco
import msgspec

from longtail.data.images import MAX_PIXELS
from longtail.data.records import NULL, Annotation, Id, Image, RunLengths, same_id
from longtail.data.segmentation import (
    as_rle,
    has_numbers,
    is_one_polygon,
    measure,
    parse_mask,
    respelled_mask,
)

_NO_MASK, _EMPTY_LIST = msgspec.Raw(), msgspec.Raw(b"[]")


def repair_object(
    annotation: Annotation, image: Image, all_crowds: bool, repairs: Counter[str]
) -> bool:
    """Gives the annotation an upright box, an area and a valid mask or none.

    Returns False if it locates nothing. Raises ValueError if it is malformed.
    """
    has_mask = _repair_mask(annotation, image, repairs)
    # CVAT, known by its "occluded" attribute, calls every painted mask a crowd.
    if annotation.iscrowd and (all_crowds or b'"occluded"' in bytes(annotation.attributes)):
        annotation.iscrowd = False
        repairs["ordinary objects marked as crowds"] += 1

    box: Any = annotation.bbox
    if box and len(box) != 4:
        raise ValueError(f"its bbox must be x, y, width, height, not {list(box)}")
    if not box or None in box or not math.isfinite(sum(box)):
        if not has_mask:
            kind = "boxes that are not finite" if box else "labels with no box or mask"
            repairs[f"{kind}, left out"] += 1
            return False
        box = _measure(annotation)[0]
        repairs["boxes taken from their masks"] += 1
    if box[2] < 0 or box[3] < 0:
        x, y, width, height = box
        box = min(x, x + width), min(y, y + height), abs(width), abs(height)
        repairs["boxes of negative width or height, turned round"] += 1
    if not (annotation.area and 0 < annotation.area < math.inf):
        annotation.area = (_measure(annotation)[1] if has_mask else 0) or box[2] * box[3]
        repairs["missing or zero areas, measured"] += 1
    if annotation.attributes is not NULL and (degrees := _rotation(annotation.attributes)):
        box = _measure(annotation)[0] if has_mask else _enclosing_box(box, degrees)
        repairs["rotated boxes, replaced by their enclosing boxes"] += 1
    annotation.bbox = box
    return True


def _measure(annotation: Annotation) -> tuple[tuple[float, ...], float]:
    return measure(parse_mask(annotation.segmentation) or [])


def _repair_mask(annotation: Annotation, image: Image, repairs: Counter[str]) -> bool:
    """Returns whether the annotation has a mask."""
    text = annotation.segmentation
    if text is NULL:
        annotation.segmentation = _NO_MASK
        return False
    if is_one_polygon(text):
        return True
    try:
        mask = parse_mask(text)
    except ValueError:
        mask = None
    if mask is None and text != _EMPTY_LIST:
        try:
            annotation.segmentation = respelled_mask(text)
            mask = parse_mask(annotation.segmentation)
        except ValueError as error:
            raise ValueError(f"bad segmentation: {error}") from error
        if mask is not None:
            repairs["masks in another layout than COCO's, converted"] += 1
        elif has_numbers(text):
            repairs["degenerate polygons, whose boxes are kept"] += 1
    if mask is None:
        annotation.segmentation = _NO_MASK
    elif isinstance(mask, RunLengths):
        _check_run_lengths(mask, image)
    return mask is not None


def _check_run_lengths(mask: RunLengths, image: Image) -> None:
    height, width = mask.size
    if image.height and mask.size != (image.height, image.width):
        raise ValueError(
            f"its mask is {width}×{height}, and the image {image.width}×{image.height}"
        )
    if not 0 < height * width <= MAX_PIXELS or height < 0:
        raise ValueError(f"its mask is {width}×{height}")
    if isinstance(mask.counts, list) and (
        sum(mask.counts) != height * width or min(mask.counts) < 0
    ):
        raise ValueError(f"its run lengths do not add up to {width}×{height}")
    hotcoco.mask.area(as_rle(mask, height, width))  # raises ValueError for a damaged string


class _Attributes(msgspec.Struct):
    rotation: float = 0


def _rotation(attributes: msgspec.Raw) -> float:
    """CVAT's rotation of a box about its centre, in degrees."""
    try:
        degrees = msgspec.json.decode(attributes, type=_Attributes, strict=False).rotation
    except msgspec.ValidationError:  # attributes are free-form in other tools
        return 0
    return degrees % 180 if math.isfinite(degrees) else 0


def _enclosing_box(box: tuple[float, ...], degrees: float) -> tuple[float, ...]:
    x, y, width, height = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    wide, high = round(width * cos + height * sin, 6), round(width * sin + height * cos, 6)
    return x + (width - wide) / 2, y + (height - high) / 2, wide, high


def merge_repeated_images(
    images: list[Image], annotations: list[Annotation], repairs: Counter[str]
) -> tuple[list[Image], list[Annotation], list[tuple[Id, Id]]]:
    """Makes one image of the records that name one file. Apart, each calls the others' objects
    background.

    Records that contradict each other repeat the image on purpose, and stay apart. Also returns
    each id that was merged, with the id that it became.
    """
    by_file = defaultdict(list)
    for image in images:
        if image.file_name or image.coco_url:
            name = posixpath.normpath((image.file_name or "").replace("\\", "/"))
            by_file[name, image.coco_url, image.height, image.width].append(image)
    groups = [group for group in by_file.values() if len(group) > 1]
    if not groups or any(_checked_classes(i) != _checked_classes(g[0]) for g in groups for i in g):
        return images, annotations, []

    objects: dict[Id, list[Annotation]] = {same_id(i.id): [] for group in groups for i in group}
    for annotation in annotations:
        if (own := objects.get(same_id(annotation.image_id))) is not None:
            own.append(annotation)
    merged: dict[Id, Id] = {}
    repeats: set[int] = set()
    for first, *others in groups:
        found = _repeated_objects([objects[same_id(image.id)] for image in (first, *others)])
        if found is not None:
            repeats.update(map(id, found))
            merged |= {same_id(image.id): same_id(first.id) for image in others}
    for old, new in merged.items():
        for annotation in objects[old]:
            annotation.image_id = new
    repairs["images listed under several ids, merged"] += len(merged)
    repairs["objects repeated under several image ids, merged"] += len(repeats)
    return (
        [image for image in images if same_id(image.id) not in merged],
        [annotation for annotation in annotations if id(annotation) not in repeats],
        list(merged.items()),
    )


def _checked_classes(image: Image) -> tuple[list[Id], list[Id]]:
    return image.neg_category_ids or [], image.not_exhaustive_category_ids or []


def _repeated_objects(by_record: list[list[Annotation]]) -> list[Annotation] | None:
    """The objects that an earlier record has too, or None if it has one under another class."""
    classes: dict[Any, set[Id]] = defaultdict(set)
    repeats = []
    for annotations in by_record:
        boxes = [(a.bbox or bytes(a.segmentation), a) for a in annotations]
        for box, annotation in boxes:
            if box in classes:
                if same_id(annotation.category_id) not in classes[box]:
                    return None
                repeats.append(annotation)
        for box, annotation in boxes:
            classes[box].add(same_id(annotation.category_id))
    return repeats
