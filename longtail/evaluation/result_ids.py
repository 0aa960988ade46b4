"""Which of the ground truth's images and categories the ids in a results file mean."""

import logging
import os
import posixpath
from dataclasses import dataclass
from typing import Self

from longtail.data.building import class_name
from longtail.data.image_names import match_names
from longtail.data.records import Id, Image, same_id
from longtail.data.store import Store
from longtail.errors import some
from longtail.structures.classes import Category

logger = logging.getLogger(__name__)

LEFT_OUT = -1


@dataclass(frozen=True)
class Places:
    """Each id's place in the store, or LEFT_OUT for an id that is valid and is not scored."""

    images: dict[Id, int]
    categories: dict[Id, int]

    @classmethod
    def by_id(cls, store: Store) -> Self:
        """Every id in the user's file is valid, whatever became of it. So are names."""
        images = {same_id(store.image_id(place)): place for place in range(len(store))}
        images |= {old: images[new] for old, new in store.aliases.images if new in images}
        categories = {same_id(c.id): place for place, c in enumerate(store.categories)}
        for old, new in store.aliases.categories:
            categories[old] = LEFT_OUT if new is None else categories[new]
        # Ultralytics writes the id of 000139.jpg as 139.
        unpadded = {int(i): p for i, p in images.items() if isinstance(i, str) and i.isdecimal()}
        names = [os.fsdecode(name) for name in store.file_names.tolist()]
        files: dict[Id, int] = {
            n: place for place, n in enumerate(names) if posixpath.splitext(n)[1]
        }
        classes: dict[Id, int] = {c.name: place for place, c in enumerate(store.categories)}
        return cls(files | unpadded | images, classes | categories)

    @classmethod
    def by_name(cls, store: Store, images: list[Image], categories: list[Category]) -> Self:
        """For a COCO file of detections, which numbers its own images and categories."""
        same_ids = cls.by_id(store)
        return cls(
            _pair_images(store, images, same_ids.images),
            _pair_categories(store, categories) if categories else same_ids.categories,
        )


def _pair_images(store: Store, images: list[Image], by_id: dict[Id, int]) -> dict[Id, int]:
    files = [(image.file_name or image.coco_url or "").replace("\\", "/") for image in images]
    columns = [
        [os.fsdecode(name) for name in column.tolist()]
        for column in (store.file_names, store.url_names)
    ]
    if not any(files) or not any(map(any, columns)):
        return by_id
    places = {
        same_id(image.id): by_id[same_id(image.id)]
        for image, file in zip(images, files, strict=True)
        if same_id(image.id) in by_id and columns[0][by_id[same_id(image.id)]] == file
    }
    for names in columns:
        if len(set(places.values())) == len(store):
            break
        paired = set(places.values())
        for place, matches in enumerate(match_names(names, files)):
            if len(matches) > 1 and place not in paired:
                both = f"{files[matches[0]]} and {files[matches[1]]}"
                raise ValueError(f"both {both} could be the image {names[place]}")
            if matches and place not in paired:
                places.setdefault(same_id(images[matches[0]].id), place)
    if not places:
        raise ValueError(f"they have none of its images ({some(files, 3)})")
    if unlabelled := len(images) - len(places):
        logger.warning(f"{unlabelled:,} of the results' images have no ground truth to score by.")
    if absent := len(store) - len(set(places.values())):
        logger.warning(f"{absent:,} images are not in the results. Their objects count as missed.")
    return {same_id(image.id): LEFT_OUT for image in images} | places


def _pair_categories(store: Store, categories: list[Category]) -> dict[Id, int]:
    by_name = {category.name: place for place, category in enumerate(store.categories)}
    places = {same_id(c.id): by_name.get(class_name(c.name), LEFT_OUT) for c in categories}
    unknown = [c.name for c in categories if places[same_id(c.id)] == LEFT_OUT]
    if len(unknown) == len(categories):
        raise ValueError(f"they have none of its classes ({some(unknown)})")
    if unknown:
        logger.warning(f"These classes have no ground truth to score by: {some(unknown)}.")
    return places
