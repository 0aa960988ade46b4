"""Folders of object-centric images, with one folder for each class."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

from longtail.data.images import is_image_name
from longtail.data.wordnet import imagenet_synset
from longtail.errors import UserError, some
from longtail.structures.classes import Category, numbered_after


@dataclass(frozen=True)
class ObjectCentric:
    paths: np.ndarray  # as bytes, class by class
    labels: np.ndarray
    unmatched: list[str]
    """Folders that name no class, or more than one."""

    def __len__(self) -> int:
        return len(self.paths)

    def coverage(self, names: Sequence[str]) -> str:
        """A few sentences on which classes have images."""
        counts = np.bincount(self.labels, minlength=len(names))
        without = [name for name, count in zip(names, counts, strict=True) if not count]
        text = f"{len(self):,} object-centric images, of {len(names) - len(without):,} classes."
        if without:
            text += f" {len(without):,} classes have none: {', '.join(without)}."
        if self.unmatched:
            text += f" Folders that match no class, or several: {some(self.unmatched)}."
            text += " DATASETS.ADD_CLASSES True makes classes of those that are new."
        return text


def find_object_centric(
    roots: Sequence[str], categories: Sequence[Category], exclude: Sequence[str] = ()
) -> ObjectCentric:
    """The images under `roots`, except those whose names match a pattern in `exclude`."""
    found: list[tuple[int, bytes]] = []
    unmatched = []
    for root in (Path(root).expanduser() for root in roots):
        folders = class_folders(root)
        labels = match_folders(folders, categories)
        if not labels:
            raise UserError(
                f"No folder in {root} is named after a class, such as {categories[0].name!r}. "
                f"It has: {some(folders)}."
            )
        unmatched += [name for name in folders if name not in labels]
        for name, label in labels.items():
            found += [(label, path) for path in _images_in(root.resolve() / name, exclude)]
    if not found:
        raise UserError(f"There are no images in the class folders of {some(roots)}.")
    image_labels, paths = zip(*sorted(found), strict=True)
    return ObjectCentric(np.array(paths), np.array(image_labels), unmatched)


def new_categories(roots: Sequence[str], known: Sequence[Category]) -> list[Category]:
    """One for each folder of images that names no known class. An ImageNet id is no name."""
    taken = {
        _key(name) for own in known for name in (own.name, own.synset or "", *(own.synonyms or ()))
    }
    names: dict[str, str] = {}
    for root in (Path(root).expanduser() for root in roots):
        folders = class_folders(root)
        for name in sorted(set(folders) - match_folders(folders, known).keys()):
            is_new = _key(name) not in taken and not re.fullmatch(r"n\d{8}", name)
            if is_new and next(_images_in(root / name), None):
                names.setdefault(_key(name), name)
    return numbered_after(known, list(names.values()))


def _images_in(top: Path, exclude: Sequence[str] = ()) -> Iterator[bytes]:
    for folder, inner, files in os.walk(top, followlinks=True):
        inner[:] = [part for part in inner if part[0] != "."]
        for file in files:
            if is_image_name(file) and not any(fnmatch(file, pattern) for pattern in exclude):
                yield os.fsencode(f"{folder}/{file}")


def class_folders(root: Path) -> list[str]:
    if not root.is_dir():
        raise UserError(f"The folder of object-centric images {root} does not exist.")
    if names := sorted(e.name for e in os.scandir(root) if e.is_dir() and e.name[0] != "."):
        return names
    raise UserError(f"{root} must have one folder of images for each class, and has no folders.")


def match_folders(folders: Sequence[str], categories: Sequence[Category]) -> dict[str, int]:
    """The class that each folder names: by name, or else by synset, or else by synonym.

    An ImageNet id stands for its synset. A class with no synset takes the id whose first word is
    the class's name, unless several of the folders have that word, as the bird and the machine
    called crane do.
    """
    names, synsets, synonyms = (defaultdict[str, set[int]](set) for _ in range(3))
    for label, category in enumerate(categories):
        names[_key(category.name)].add(label)
        synsets[_key(category.synset or "")].add(label)
        for synonym in category.synonyms or ():
            synonyms[_key(synonym)].add(label)
    exact = {category.name: label for label, category in enumerate(categories)}

    keys = {name: _key(imagenet_synset(name) or name) for name in folders}
    senses = defaultdict(set)
    for key in keys.values():
        senses[key.partition(".n.")[0]].add(key)

    matched = {}
    for name, key in keys.items():
        labels = {exact[name]} if name in exact else names[key] or synsets[key] or synonyms[key]
        word = key.partition(".n.")[0]
        if not labels and len(senses[word] - {word}) == 1:
            labels = {label for label in names[word] if not categories[label].synset}
        if len(labels) == 1:
            (matched[name],) = labels
    return matched


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
