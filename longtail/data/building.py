"""From any format's records to the store: every format gets its repairs and checks here."""

import io
import os
import unicodedata
from collections import Counter
from itertools import chain
from operator import itemgetter

import msgspec
import numpy as np

from longtail.data.images import MAX_PIXELS
from longtail.data.records import AnnotationFile, Id, Image, same_id
from longtail.data.repairs import merge_repeated_images, repair_object
from longtail.data.sense import checked_for_sense
from longtail.data.store import Aliases, Store, join, starts
from longtail.errors import UserError
from longtail.structures.classes import FREQUENCY_GROUPS, Category

MAX_OBJECTS = 10_000


def build_store(file: AnnotationFile, source: str) -> Store:
    """`source` is what errors call the file."""
    try:
        store = _build(file)
    except ValueError as error:
        raise UserError(f"{source}: {error}.") from error
    return checked_for_sense(store, store.sizes, source)


def _build(file: AnnotationFile) -> Store:
    repairs = Counter(file.reader_repairs())
    images = _distinct_images(file.images, repairs)
    images, annotations, merged = merge_repeated_images(images, file.annotations or [], repairs)
    used = {same_id(identifier) for identifier in {a.category_id for a in annotations}}
    categories, category_at = _distinct_categories(file.categories, used, repairs)
    image_at = {same_id(image.id): place for place, image in enumerate(images)}

    owner = _places([a.image_id for a in annotations], image_at, "images")
    category = _places([a.category_id for a in annotations], category_at, "categories")
    all_crowds, keep = all(a.iscrowd for a in annotations), []
    for number, (annotation, place) in enumerate(zip(annotations, owner.tolist(), strict=True)):
        try:
            keep.append(repair_object(annotation, images[place], all_crowds, repairs))
        except ValueError as error:
            where = f"annotations[{number}], of image {annotation.image_id!r}"
            raise ValueError(f"{where}: {error}") from error
    if annotations and not any(keep):
        raise ValueError("none of its annotations has a finite bbox or a segmentation")

    order = np.flatnonzero(keep)
    order = order[np.argsort(owner[order], kind="stable")]
    counts = np.bincount(owner[order], minlength=len(images))
    if counts.max() > MAX_OBJECTS:
        name = images[counts.argmax()].id
        raise ValueError(
            f"image {name!r} has {counts.max():,} objects; the limit is {MAX_OBJECTS:,}"
        )
    annotations = [annotations[i] for i in order.tolist()]
    coordinates = chain.from_iterable(a.bbox or () for a in annotations)
    boxes = np.fromiter(coordinates, float).reshape(-1, 4)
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
        Aliases(merged, _category_aliases(file.categories, categories, category_at)),
        np.array([msgspec.json.encode(image.id) for image in images]),
        np.array([os.fsencode((image.file_name or "").replace("\\", "/")) for image in images]),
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


def class_name(text: str) -> str:
    """One spelling of a name, so that two files agree on it."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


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
            repairs["images of unstated size, which is read from the file"] += 1
        elif image.height * image.width > MAX_PIXELS:  # type: ignore[operator]
            raise ValueError(f"image {image.id!r} has over {MAX_PIXELS:,} pixels")
    return [image for _, image in sorted(by_id.items(), key=itemgetter(0))]


def _distinct_categories(
    categories: list[Category], used: set[Id], repairs: Counter[str]
) -> tuple[list[Category], dict[Id, int]]:
    """One category for each name, in order of id, and each id's place among them."""
    for category in categories:
        category.name = class_name(category.name)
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


def _category_aliases(
    listed: list[Category], kept: list[Category], place_of: dict[Id, int]
) -> list[tuple[Id, Id | None]]:
    new_ids = {old: same_id(kept[place].id) for old, place in place_of.items()}
    old_ids = [same_id(category.id) for category in listed]
    return [(old, new_ids.get(old)) for old in old_ids if new_ids.get(old) != old]


def _places(ids: list[Id], place_of: dict[Id, int], listing: str) -> np.ndarray:
    try:
        places = {identifier: place_of[same_id(identifier)] for identifier in set(ids)}
    except KeyError as error:
        raise ValueError(
            f'an annotation refers to the id {error}, which is not in "{listing}"'
        ) from error
    return np.fromiter(map(places.__getitem__, ids), np.int64, len(ids))
