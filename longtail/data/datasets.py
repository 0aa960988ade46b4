"""A dataset is annotations, and the images they describe."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from longtail.data.cache import read_split
from longtail.data.formats import find_split, is_dataset
from longtail.data.image_names import find_images, image_folder
from longtail.data.images import BrokenImage, ImageFile, SkippedImages, image_size
from longtail.data.selection import distinct_pairs
from longtail.data.sense import checked_for_sense
from longtail.data.store import Store
from longtail.errors import UserError, some
from longtail.structures.classes import Category, Classes


@dataclass(frozen=True)
class ImageFiles:
    name: str
    paths: np.ndarray  # [I], as bytes
    sizes: np.ndarray  # [I, 2], heights and widths

    def __len__(self) -> int:
        return len(self.paths)

    def open(self, image: int) -> ImageFile:
        height, width = self.sizes[image].tolist()
        return ImageFile.open(os.fsdecode(self.paths[image]), (height, width))


@dataclass(frozen=True)
class Dataset(ImageFiles):
    store: Store

    def labels(self, names: Sequence[str]) -> np.ndarray:
        """Each category's place in `names`, or -1. Files may number their classes differently."""
        place = {name: label for label, name in enumerate(names)}
        return np.array([place.get(category.name, -1) for category in self.store.categories])


def is_annotation_file(name: str) -> bool:
    return name.lower().endswith(".json") or Path(name).is_file()


def open_annotations(name: str, image_root: str = "") -> tuple[Store, Path]:
    """`name` is a registered dataset, a dataset of one split, or PATH:SPLIT.

    Returns its annotations, and the folder that their file names start from.
    """
    if is_dataset(name) or Path(name).is_file():
        split = find_split(name, image_root)
        store = read_split(split)
        return store, image_folder(store, split.image_folders)
    from longtail.data.catalog import load_registered  # imports torch

    return load_registered(name)


def load_dataset(name: str, image_root: str = "") -> Dataset:
    store, root = open_annotations(name, image_root)
    paths, missing = find_images(store, root)
    if missing:
        raise UserError(
            f"{len(missing):,} of the {len(store):,} images of {name} are not in {root}: "
            f"{some(missing, 3)}. DATASETS.IMAGE_ROOT says where an annotation file's images are."
        )
    return with_images(name, store, paths)


def with_images(name: str, store: Store, paths: np.ndarray) -> Dataset:
    """Reads the sizes that the annotations leave out, and checks the boxes against them."""
    sizes, unstated = np.array(store.sizes), np.flatnonzero(store.sizes[:, 0] == 0)
    for image in unstated:
        sizes[image] = image_size(os.fsdecode(paths[image]))
    if len(unstated):
        store = checked_for_sense(store, sizes, name)
    return Dataset(name, paths, sizes, store)


def inspect_images(
    paths: np.ndarray, stated_sizes: np.ndarray | None = None
) -> Iterator[ImageFile | BrokenImage]:
    """Decodes each image, on all cores, and gives its header or what is wrong with it."""

    def inspect(image: int) -> ImageFile | BrokenImage:
        stated = None if stated_sizes is None else tuple(stated_sizes[image].tolist())
        try:
            file = ImageFile.open(
                os.fsdecode(paths[image]), stated if stated and stated[0] else None
            )
            file.pixels((1, 1))
        except BrokenImage as error:
            return error
        return file._replace(data=b"")

    with ThreadPoolExecutor() as pool:
        for start in range(0, len(paths), 1024):
            yield from pool.map(inspect, range(start, min(start + 1024, len(paths))))


def usable_images(name: str, paths: np.ndarray) -> tuple[ImageFiles, np.ndarray]:
    """The images that decode, and their places in `paths`. The others are named in the log."""
    sizes, skipped = np.zeros((len(paths), 2), np.int64), SkippedImages()
    for image, result in enumerate(inspect_images(paths)):
        if isinstance(result, BrokenImage):
            skipped.report({result.path: result.reason})
        else:
            sizes[image] = result.size
    usable = np.flatnonzero(sizes[:, 0])
    return ImageFiles(name, paths[usable], sizes[usable]), usable


def all_categories(stores: Sequence[Store]) -> list[Category]:
    """The categories of all the stores, one for each name, in order of first appearance."""
    by_name: dict[str, Category] = {}
    for store in stores:
        for category in store.categories:
            by_name.setdefault(category.name, category)
    return list(by_name.values())


def trainable(store: Store) -> np.ndarray:
    """Which objects training uses: all but crowds and empty boxes."""
    return ~store.crowd & (store.boxes[:, 2] > 0) & (store.boxes[:, 3] > 0)


def object_labels(datasets: Sequence[Dataset], names: Sequence[str]) -> np.ndarray:
    """Every object's place in `names`, or -1 if training cannot use it."""
    return np.concatenate(
        [np.where(trainable(d.store), d.labels(names)[d.store.category], -1) for d in datasets]
    )


def count_classes(stores: Sequence[Store], categories: list[Category] | None = None) -> Classes:
    """Of the stores' own categories, or of `categories`, which must include them."""
    categories = categories or all_categories(stores)
    names = [category.name for category in categories]
    num_images = 0
    place, total = {name: label for label, name in enumerate(names)}, len(names)
    images, instances, scales = np.zeros(total, int), np.zeros(total, int), np.zeros(total)
    for store in stores:
        keep = trainable(store)
        labels = np.array([place[c.name] for c in store.categories])[store.category[keep]]
        num_images += int(np.count_nonzero(np.bincount(store.object_images[keep])))
        images += np.bincount(distinct_pairs(store.object_images[keep], labels)[1], minlength=total)
        instances += np.bincount(labels, minlength=total)
        scales += np.bincount(labels, np.sqrt(store.boxes[keep, 2:].prod(1)), total)
    means = scales / instances.clip(1)
    return Classes(categories, images.tolist(), instances.tolist(), means.tolist(), num_images)
