"""Checks an annotation file's records, mends what has only one reading, and makes the store."""

import io
import unicodedata
from collections import Counter
from itertools import chain
from operator import itemgetter

import hotcoco
import msgspec
import numpy as np

from longtail.data.images import MAX_PIXELS
from longtail.data.records import Annotation, AnnotationFile, Id, Image, RunLengths, same_id
from longtail.data.segmentation import as_rle, measure, parse_mask
from longtail.data.store import Store, join, starts
from longtail.errors import UserError
from longtail.structures.classes import FREQUENCY_GROUPS, Category

MAX_OBJECTS = 10_000


def build_store(file: AnnotationFile, source: str) -> Store:
    """`source` is what errors call the file."""
    try:
        return _build(file)
    except ValueError as error:
        raise UserError(f"{source}: {error}.") from error


def _build(file: AnnotationFile) -> Store:
    repairs: Counter[str] = Counter()
    annotations = file.annotations or []
    images = _distinct_images(file.images, repairs)
    used = {same_id(identifier) for identifier in {a.category_id for a in annotations}}
    categories, category_at = _distinct_categories(file.categories, used, repairs)
    image_at = {same_id(image.id): place for place, image in enumerate(images)}

    owner = _places([a.image_id for a in annotations], image_at, "images")
    category = _places([a.category_id for a in annotations], category_at, "categories")
    counts = np.bincount(owner, minlength=len(images))
    if counts.max() > MAX_OBJECTS:
        name = images[counts.argmax()].id
        raise ValueError(
            f"image {name!r} has {counts.max():,} objects; the limit is {MAX_OBJECTS:,}"
        )

    all_crowds = all(a.iscrowd for a in annotations)
    for number, (annotation, place) in enumerate(zip(annotations, owner.tolist(), strict=True)):
        try:
            _mend(annotation, images[place], all_crowds, repairs)
        except ValueError as error:
            where = f"annotations[{number}], of image {annotation.image_id!r}"
            raise ValueError(f"{where}: {error}") from error

    order = np.argsort(owner, kind="stable")
    annotations = [annotations[i] for i in order.tolist()]
    boxes = np.fromiter(chain.from_iterable(a.bbox or () for a in annotations), float).reshape(
        -1, 4
    )
    if not np.isfinite(boxes).all():
        culprit = annotations[np.isfinite(boxes).all(1).argmin()]
        raise ValueError(f"image {culprit.image_id!r} has a bbox that is not finite")
    repairs["boxes with no width or height, which training skips"] = int(
        (boxes[:, 2:] <= 0).any(1).sum()
    )

    def category_lists(field: str) -> tuple[np.ndarray, np.ndarray]:
        lists = (map(same_id, getattr(image, field) or ()) for image in images)
        return join([[category_at[i] for i in ids if i in category_at] for ids in lists])

    masks = io.BytesIO()
    masks.writelines(a.segmentation for a in annotations)
    return Store(
        categories,
        dict(+repairs),
        np.array([msgspec.json.encode(image.id) for image in images]),
        np.array([(image.file_name or "").replace("\\", "/").encode() for image in images]),
        np.array(["/".join((i.coco_url or "").split("/")[-2:]).encode() for i in images]),
        np.array([(image.height, image.width) for image in images], np.int64),
        *category_lists("neg_category_ids"),
        *category_lists("not_exhaustive_category_ids"),
        object_starts=starts(counts),
        category=category[order],
        boxes=boxes,
        areas=np.array([a.area for a in annotations], np.float64),
        crowd=np.array([bool(a.iscrowd) for a in annotations], bool),
        masks=np.frombuffer(masks.getbuffer(), np.uint8),
        mask_starts=starts(len(a.segmentation) for a in annotations),
    )


def _id_order(identifier: Id) -> tuple[bool, Id]:
    key = same_id(identifier)
    return isinstance(key, str), key


def _distinct_images(images: list[Image], repairs: Counter[str]) -> list[Image]:
    if not images:
        raise ValueError("it lists no images")
    by_id: dict[tuple[bool, Id], Image] = {}
    for image in images:
        first = by_id.setdefault(_id_order(image.id), image)
        if (first.file_name, first.coco_url) != (image.file_name, image.coco_url):
            names = f"{first.file_name} and {image.file_name}"
            raise ValueError(
                f"{names} both have the id {image.id!r}, so their objects are mixed up"
            )
        repairs["images listed twice"] += first is not image
        if min(image.height or 0, image.width or 0) <= 0:
            image.height = image.width = 0
            repairs["images of unstated size, which is read from the picture"] += 1
        elif image.height * image.width > MAX_PIXELS:  # type: ignore[operator]
            raise ValueError(f"image {image.id!r} has over {MAX_PIXELS:,} pixels")
    return [image for _, image in sorted(by_id.items(), key=itemgetter(0))]


def _distinct_categories(
    categories: list[Category], used: set[Id], repairs: Counter[str]
) -> tuple[list[Category], dict[Id, int]]:
    """One category for each name, in order of id, and each id's place among them."""
    for category in categories:  # so that two files agree on a name
        category.name = unicodedata.normalize("NFC", category.name).replace("\xa0", " ").strip()
    parents = {c.supercategory for c in categories if c.supercategory != c.name}
    parents |= {c.name for c in categories if c.supercategory == "none"} & {
        c.supercategory for c in categories
    }
    kept: list[Category] = []
    by_name: dict[str, int] = {}
    by_id: dict[Id, int] = {}
    for category in sorted(categories, key=lambda c: _id_order(c.id)):
        key, is_root = same_id(category.id), category.supercategory in (None, "", "none")
        if key not in used and is_root and category.name in parents:
            repairs["unused parent categories, dropped"] += 1
            continue
        if category.frequency not in (None, *FREQUENCY_GROUPS):
            raise ValueError(f"the frequency of {category.name!r} must be r, c or f")
        place = by_name.setdefault(category.name, len(kept))
        if by_id.setdefault(key, place) != place:
            names = f"{kept[by_id[key]].name!r} and {category.name!r}"
            raise ValueError(f"the categories {names} both have the id {category.id!r}")
        if place == len(kept):
            kept.append(category)
        else:
            repairs["categories with the same name, merged"] += 1
    if not kept:
        raise ValueError("it lists no categories")
    return kept, by_id


def _places(ids: list[Id], place_of: dict[Id, int], listing: str) -> np.ndarray:
    try:
        places = {identifier: place_of[same_id(identifier)] for identifier in set(ids)}
    except KeyError as error:
        raise ValueError(
            f'an annotation refers to the id {error}, which is not in "{listing}"'
        ) from error
    return np.fromiter(map(places.__getitem__, ids), np.int64, len(ids))


def _mend(annotation: Annotation, image: Image, all_crowds: bool, repairs: Counter[str]) -> None:
    try:
        mask = parse_mask(annotation.segmentation)
    except ValueError as error:
        raise ValueError(f"bad segmentation: {error}") from error
    if mask is None:
        repairs["degenerate polygons, whose boxes are kept"] += len(annotation.segmentation) > 4
        annotation.segmentation = msgspec.Raw()
    elif isinstance(mask, RunLengths):
        _check_run_lengths(mask, image)

    # CVAT, known by its "occluded" attribute, calls every painted mask a crowd.
    if annotation.iscrowd and (all_crowds or b'"occluded"' in bytes(annotation.attributes)):
        annotation.iscrowd = False
        repairs["ordinary objects marked as crowds"] += 1
    if not annotation.bbox:
        if mask is None:
            raise ValueError("it has neither a bbox nor a segmentation")
        annotation.bbox = measure(mask)[0]
        repairs["boxes taken from their masks"] += 1
    if len(annotation.bbox) != 4:
        raise ValueError(f"its bbox must be x, y, width, height, not {list(annotation.bbox)}")
    if not (annotation.area and annotation.area > 0):
        box_area = abs(annotation.bbox[2] * annotation.bbox[3])
        annotation.area = (measure(mask)[1] if mask else 0) or box_area
        repairs["missing or zero areas, measured"] += 1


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
