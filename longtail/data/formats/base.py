"""What a format gives: splits, and their records."""

import posixpath
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from longtail.data.formats.listing import Listing
from longtail.data.images import Size
from longtail.data.records import Annotation, AnnotationFile, Id, Image, Segmentation, as_raw
from longtail.data.segmentation import measure
from longtail.data.store import Store
from longtail.structures.classes import Category


@dataclass(frozen=True)
class Split:
    """A part of a dataset that has been found, and not yet read."""

    name: str
    """Usually train, val or test."""
    origin: str
    """The file or folder that messages call it by."""
    files: Sequence[str]
    """Every file that `read` depends on. It is read again when one of them changes."""
    read: Callable[[], AnnotationFile]
    image_folders: Sequence[Path]
    """Where its file names may start from. If none has the images, the last is searched."""
    format: str = ""
    """The format's name, which is filled in when the split is found."""


Format = Callable[[Listing], list[Split]]
"""Gives the splits among a dataset's files, or none if they are in another format."""


class _Registry(dict[str, Format]):
    """Used like detectron2's `Registry`, whose import would slow every command that reads data."""

    def register(self) -> Callable[[Format], Format]:
        def add(find: Format) -> Format:
            if self.setdefault(find.__name__, find) is not find:
                raise ValueError(f"A dataset format named {find.__name__} is already registered.")
            return find

        return add


DATASET_FORMAT_REGISTRY = _Registry()


@dataclass(frozen=True, kw_only=True)
class Subset(Split):
    """Some of the images of another split."""

    whole: Split
    select: Callable[[Store], np.ndarray]


class _ReadFile(AnnotationFile):
    repairs: dict[str, int] = {}  # noqa: RUF012  msgspec copies it

    def reader_repairs(self) -> dict[str, int]:
        return self.repairs


class Records:
    """Collects a split's images, each followed by its objects."""

    def __init__(self) -> None:
        self.repairs: Counter[str] = Counter()
        self._images: list[Image] = []
        self._objects: list[Annotation] = []

    def add_image(self, file_name: str, size: Size | None = None) -> None:
        """`size` is the height and width. Without it, they are read from the image."""
        height, width = size or (None, None)
        self._images.append(Image(len(self._images), file_name, None, height, width))

    def add_object(
        self,
        category: Id,
        corners: Sequence[float] | None = None,
        mask: Segmentation = None,
        crowd: bool = False,
        rotation: float = 0,
    ) -> None:
        """An object of the last image: its box as x1, y1, x2, y2 in pixels, its mask, or both.

        `category` is the class's name, or its key in the `class_names` that `file` is given.
        `rotation` turns the box about its centre, in degrees.
        """
        annotation = Annotation(len(self._images) - 1, category, iscrowd=crowd)
        if mask:
            annotation.segmentation = as_raw(mask)
            annotation.bbox, annotation.area = measure(mask)
        if corners is not None:
            x1, y1, x2, y2 = corners
            annotation.bbox = x1, y1, x2 - x1, y2 - y1
            annotation.area = annotation.area or abs((x2 - x1) * (y2 - y1))
        if rotation:
            annotation.attributes = as_raw({"rotation": rotation})
        self._objects.append(annotation)

    def file(self, class_names: Mapping[int, str] | None = None) -> AnnotationFile:
        """The records. An image's id is its stem, or its whole name if two images share a stem.

        Without `class_names`, the classes are numbered from 1 in order of name.
        """
        names = [image.file_name or "" for image in self._images]
        stems = [posixpath.splitext(name.rpartition("/")[2])[0] for name in names]
        ids = stems if len(set(stems)) == len(stems) else names
        for image, image_id in zip(self._images, ids, strict=True):
            image.id = image_id.encode(errors="backslashreplace").decode()
        for annotation in self._objects:
            annotation.image_id = self._images[int(annotation.image_id)].id
        if class_names is None:
            class_names = dict(enumerate(sorted({str(a.category_id) for a in self._objects}), 1))
            numbers = {name: number for number, name in class_names.items()}
            for annotation in self._objects:
                annotation.category_id = numbers[str(annotation.category_id)]
        categories = [Category(number, name) for number, name in class_names.items()]
        return _ReadFile(self._images, categories, self._objects, dict(self.repairs))
