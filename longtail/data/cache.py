"""Reads each dataset once."""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from longtail.data.building import build_store
from longtail.data.cache_entries import entry_folder, filling
from longtail.data.formats import Split, find_split
from longtail.data.formats.base import Subset
from longtail.data.store import Store
from longtail.garbage import without_gc

_LAYOUT_VERSION = 2  # raise it when the store, a reader or a repair changes
_WORTH_CACHING = 2**20  # bytes
_MANY_FILES = 100

logger = logging.getLogger(__name__)


def load_store(path: str | Path, image_root: str | Path = "") -> Store:
    """The annotations of a dataset of one split, or of PATH:SPLIT.

    They are mapped from the cache if these very files were read before. `image_root` matters only
    to a format such as YOLO, whose labels cannot be read without their images.
    """
    return read_split(find_split(path, image_root))


def read_split(split: Split) -> Store:
    if isinstance(split, Subset):
        store = read_split(split.whole)
        return store.only(split.select(store))
    return _cached(split)


def _cached(split: Split) -> Store:
    files = split.files
    if len(files) < _MANY_FILES and sum(map(_size, files)) < _WORTH_CACHING:
        return _parse(split)
    root = str(split.image_folders[-1]) if len(files) > 1 else ""  # label files' names start there
    identity = os.path.realpath(split.origin), split.format, split.name, root
    folder = entry_folder("annotations", identity, files, _LAYOUT_VERSION)
    if (cached := _open_if_whole(folder)) is not None:
        return cached

    store = _parse(split)
    try:
        if _open_if_whole(folder) is None:
            shutil.rmtree(folder, ignore_errors=True)
            with filling(folder) as partial:
                store.save(partial)
        return Store.open(folder)
    except OSError as error:
        logger.warning(
            f"Cannot cache {split.origin} in {folder.parent} ({error}); it will be read each time."
        )
        return store


@without_gc()
def _parse(split: Split) -> Store:
    return build_store(split.read(), split.origin)


def _size(file: str) -> int:
    return os.path.getsize(file) if os.path.exists(file) else 0


def _open_if_whole(folder: Path) -> Store | None:
    with suppress(OSError, ValueError, EOFError):
        return Store.open(folder)
    return None
