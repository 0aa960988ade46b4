"""Annotations as columns, which workers and processes share through one memory-mapped copy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from longtail.data.records import Id, Segmentation
from longtail.data.segmentation import parse_mask
from longtail.structures.classes import Category


class Aliases(msgspec.Struct):
    """Ids that the user's file has and the store does not, each with the id that replaced it."""

    images: list[tuple[Id, Id]] = []
    categories: list[tuple[Id, Id | None]] = []
    """None for a category that was dropped."""


@dataclass(frozen=True)
class Store:
    """I images in order of id, and N objects in order of image.

    A column of lists is its values end to end, with a `_starts` column that is one longer than
    the number of lists. Categories are referred to by their place in `categories`.
    """

    categories: list[Category]
    repairs: dict[str, int]
    """What was repaired in reading, and how often."""
    aliases: Aliases

    image_ids: np.ndarray  # [I], the user's own, as JSON
    file_names: np.ndarray  # [I], UTF-8
    url_names: np.ndarray  # [I], the last folder and the name in `coco_url`
    sizes: np.ndarray  # [I, 2], height and width; 0 where not stated
    negatives: np.ndarray
    negative_starts: np.ndarray
    not_exhaustive: np.ndarray
    not_exhaustive_starts: np.ndarray
    object_starts: np.ndarray

    category: np.ndarray  # [N]
    boxes: np.ndarray  # [N, 4], as x, y, width, height
    areas: np.ndarray  # [N]
    crowd: np.ndarray  # [N]
    masks: np.ndarray  # bytes of JSON; none for an object with no mask
    mask_starts: np.ndarray

    folder: Path | None = None
    """Where the columns are mapped from."""

    def __len__(self) -> int:
        return len(self.sizes)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (Store.open, (self.folder,)) if self.folder else super().__reduce_ex__(protocol)

    @property
    def is_federated(self) -> bool:
        """Whether images say which classes they were checked for. If not, labels are exhaustive."""
        return bool(len(self.negatives) or len(self.not_exhaustive))

    @property
    def has_masks(self) -> bool:
        return len(self.masks) > 0

    @property
    def object_images(self) -> np.ndarray:
        return owners(self.object_starts)

    def image_id(self, image: int) -> Id:
        return msgspec.json.decode(bytes(self.image_ids[image]))

    def objects(self, image: int) -> np.ndarray:
        return np.arange(*self.object_starts[image : image + 2])

    def labelled(self, image: int, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The image's objects whose `labels` are not -1, and their boxes as x1, y1, x2, y2."""
        objects = self.objects(image)
        objects = objects[labels[objects] >= 0]
        boxes = self.boxes[objects]
        boxes[:, 2:] += boxes[:, :2]
        return objects, boxes

    def mask(self, index: int) -> Segmentation:
        start, stop = self.mask_starts[index : index + 2]
        return parse_mask(self.masks[start:stop].data) if stop > start else None

    def only(self, images: np.ndarray) -> "Store":
        """A store of the images for which `images` [I] is true."""
        objects = images[self.object_images]
        columns = {name: getattr(self, name)[images] for name in _IMAGE_COLUMNS}
        columns |= {name: getattr(self, name)[objects] for name in _OBJECT_COLUMNS}
        columns["object_starts"] = starts(np.diff(self.object_starts)[images])
        for name, starts_name, keep in (
            ("negatives", "negative_starts", images),
            ("not_exhaustive", "not_exhaustive_starts", images),
            ("masks", "mask_starts", objects),
        ):
            lengths = np.diff(getattr(self, starts_name))
            columns[name] = getattr(self, name)[np.repeat(keep, lengths)]
            columns[starts_name] = starts(lengths[keep])
        return replace(self, folder=None, **columns)

    def save(self, folder: Path) -> None:
        meta = self.categories, self.repairs, self.aliases
        (folder / "meta.json").write_bytes(msgspec.json.encode(meta))
        for name in _COLUMNS:
            np.save(folder / f"{name}.npy", getattr(self, name))

    @staticmethod
    def open(folder: Path) -> "Store":
        text = (folder / "meta.json").read_bytes()
        meta = msgspec.json.decode(text, type=tuple[list[Category], dict[str, int], Aliases])
        columns = {name: np.asarray(np.load(folder / f"{name}.npy", "r")) for name in _COLUMNS}
        return replace(Store(*meta, **columns), folder=folder)  # type: ignore[arg-type]


_COLUMNS = [field.name for field in fields(Store) if field.type is np.ndarray]
_IMAGE_COLUMNS = ("image_ids", "file_names", "url_names", "sizes")
_OBJECT_COLUMNS = ("category", "boxes", "areas", "crowd")


def starts(lengths: Iterable[int]) -> np.ndarray:
    return np.fromiter(chain([0], lengths), np.int64).cumsum()


def owners(list_starts: np.ndarray) -> np.ndarray:
    """The list that each value is in."""
    return np.repeat(np.arange(len(list_starts) - 1), np.diff(list_starts))


def ranks(keys: np.ndarray) -> np.ndarray:
    """How many equal keys come before each of the sorted `keys`."""
    return np.arange(len(keys)) - np.searchsorted(keys, keys)


def join(lists: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """A column of lists, and its starts."""
    return np.fromiter(chain.from_iterable(lists), np.int32), starts(map(len, lists))
