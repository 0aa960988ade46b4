"""A dataset is annotations, and the pictures they describe."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from longtail.classes import Classes
from longtail.data.cache import load_store
from longtail.data.images import Picture
from longtail.data.records import Category
from longtail.data.store import Store
from longtail.errors import UserError, some


@dataclass(frozen=True)
class Dataset:
    name: str
    store: Store
    paths: np.ndarray  # [I], as bytes
    sizes: np.ndarray  # [I, 2], with the unstated ones read from the pictures

    def __len__(self) -> int:
        return len(self.store)

    def picture(self, image: int) -> Picture:
        height, width = self.sizes[image].tolist()
        return Picture.open(os.fsdecode(self.paths[image]), (height, width))

    def labels(self, names: Sequence[str]) -> np.ndarray:
        """Each category's place in `names`, or -1. Files may number their classes differently."""
        place = {name: label for label, name in enumerate(names)}
        return np.array([place.get(category.name, -1) for category in self.store.categories])


def is_annotation_file(name: str) -> bool:
    return name.lower().endswith(".json") or Path(name).is_file()


def load_dataset(name: str, image_root: str = "") -> Dataset:
    """`name` is a registered dataset, or a file whose pictures are in `image_root` or beside it."""
    if is_annotation_file(name):
        path = Path(name).expanduser()
        store, root = load_store(path), Path(image_root).expanduser() if image_root else path.parent
    else:
        from longtail.data.catalog import load_registered  # imports torch

        store, root = load_registered(name)

    paths, missing = find_pictures(store, root)
    if missing:
        raise UserError(
            f"{len(missing):,} of the {len(store):,} pictures of {name} are not in {root}: "
            f"{some(missing, 3)}. DATASETS.IMAGE_ROOT says where an annotation file's pictures are."
        )
    sizes = np.array(store.sizes)
    for image in np.flatnonzero(sizes[:, 0] == 0):
        sizes[image] = Picture.open(os.fsdecode(paths[image])).size
    return Dataset(name, store, paths, sizes)


def find_pictures(store: Store, root: Path) -> tuple[np.ndarray, list[str]]:
    """Each image's path, and the names of those that are not there.

    LVIS names its pictures by URL, and exports keep the folders of the machine they were made on.
    So the name is tried whole, then as in the URL, then without its folders. One rule must serve
    the whole file: mixing them could pair an image with another folder's picture of that name.
    """
    prefix, listings = os.fsencode(root), {}

    def exists(path: bytes) -> bool:
        folder, _, name = path.rpartition(b"/")
        if folder not in listings:
            listings[folder] = set(os.listdir(folder)) if os.path.isdir(folder) else set()
        return name in listings[folder]

    best: tuple[list[bytes], list[bytes]] | None = None
    for drop_folders in (False, True):
        for column in (store.file_names, store.url_names):
            names = whole = column.tolist()
            if drop_folders:
                names = [name.rpartition(b"/")[2] for name in whole]
            if not any(names) or (drop_folders and len(set(names)) < len(set(whole))):
                continue
            paths = [name if name[:1] == b"/" else prefix + b"/" + name for name in names]
            missing = [name for name, path in zip(names, paths, strict=True) if not exists(path)]
            if not missing:
                return np.array(paths), []
            if best is None or len(missing) < len(best[1]):
                best = paths, missing
    if best is None:
        return store.file_names, ["images with no file_name"] * len(store)
    return np.array(best[0]), [os.fsdecode(name) for name in best[1]]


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


def count_classes(stores: Sequence[Store]) -> Classes:
    names = [category.name for category in all_categories(stores)]
    place, total = {name: label for label, name in enumerate(names)}, len(names)
    images, instances, scales = np.zeros(total, int), np.zeros(total, int), np.zeros(total)
    for store in stores:
        keep = trainable(store)
        labels = np.array([place[c.name] for c in store.categories])[store.category[keep]]
        pairs = np.unique(store.object_images[keep] * total + labels)
        images += np.bincount(pairs % total, minlength=total)
        instances += np.bincount(labels, minlength=total)
        scales += np.bincount(labels, np.sqrt(store.boxes[keep, 2:].prod(1)), total)
    means = scales / instances.clip(1)
    return Classes(
        names, images.tolist(), instances.tolist(), means.tolist(), sum(map(len, stores))
    )
