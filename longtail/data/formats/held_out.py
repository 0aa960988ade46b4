"""The file that divides a dataset with no validation split into train and val."""

from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from longtail.data.formats.base import Split, Subset
from longtail.data.formats.listing import ends_of
from longtail.data.records import read_json
from longtail.data.store import Store
from longtail.errors import UserError, some


class HeldOut(msgspec.Struct):
    dataset: str
    image_root: str
    seed: int
    held_out_images: list[str]
    """The validation images' names. All others train, including any that are added later."""

    @staticmethod
    def is_in(path: Path) -> bool:
        return path.suffix == ".json" and b'"held_out_images"' in ends_of(path)

    @staticmethod
    def read(path: Path) -> "HeldOut":
        return read_json(path, HeldOut, "a saved validation split")

    def divide(self, whole: Split) -> list[Split]:
        fields = whole.origin, whole.files, whole.read, whole.image_folders, whole.format
        return [
            Subset(name, *fields, whole=whole, select=partial(self._select, is_val=name == "val"))
            for name in ("train", "val")
        ]

    def _select(self, store: Store, is_val: bool) -> np.ndarray:
        names, held_out = image_names(store), set(self.held_out_images)
        if lost := sorted(held_out - set(names)):
            raise UserError(f"{self.dataset} no longer has its validation images {some(lost)}.")
        return np.array([(name in held_out) == is_val for name in names])


def image_names(store: Store) -> list[str]:
    """A name for each image that stays the same when the dataset is moved or added to."""
    pairs = zip(store.file_names.tolist(), store.url_names.tolist(), strict=True)
    return [(name or url).decode(errors="backslashreplace") for name, url in pairs]
