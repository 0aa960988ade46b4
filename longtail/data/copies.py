"""Finding copies of an image. Paths are arrays of bytes, as in `Dataset.paths`."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from longtail.data.images import BrokenImage, ImageFile

# Roboflow names each augmented copy ORIGINAL.rf.HASH.jpg.
_ROBOFLOW_NAME = re.compile(rb"([^/]+)\.rf\.[0-9a-zA-Z]+\.\w+$")
_THUMBNAIL = (16, 16)
_MAX_DIFFERENCE = 8  # between the thumbnails of two copies, in any pixel, out of 255


def shared_images(train_paths: np.ndarray, test_paths: np.ndarray) -> np.ndarray:
    """Whether each test image is a training image, or a copy of one."""
    groups = copy_groups(np.concatenate([train_paths, test_paths]))
    return np.isin(groups[len(train_paths) :], groups[: len(train_paths)])


def copy_groups(paths: np.ndarray, compare_pixels: bool = False) -> np.ndarray:
    """A number for each image, which it shares with its copies.

    Copies have the same bytes, or are Roboflow's augmentations of one original. `compare_pixels`
    decodes every image, and also finds copies that were resized or saved again.
    """
    distinct, rows = np.unique(paths, return_inverse=True)
    files = distinct.tolist()
    sets = [*_same_bytes(files), *_same_original(files)]
    if compare_pixels:
        sets += _same_pixels(files)
    return _connected(len(files), sets)[rows]


def _with_equal(rows: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    """The sets of two or more rows that have the same key."""
    by_key = defaultdict(list)
    for row in rows:
        by_key[key(row)].append(row)
    return [same for same in by_key.values() if len(same) > 1]


def _same_bytes(files: list[bytes]) -> list[list[int]]:
    def size(row: int) -> int:
        return os.path.getsize(files[row])

    def ending(row: int) -> bytes:
        with open(files[row], "rb") as file:
            file.seek(max(size(row) - 256, 0))
            return file.read()

    def digest(row: int) -> bytes:
        with open(files[row], "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    sets = [list(range(len(files)))]
    for key in (size, ending, digest):  # the cheapest first, so that few files are read whole
        sets = [same for rows in sets for same in _with_equal(rows, key)]
    return sets


def _same_original(files: list[bytes]) -> list[list[int]]:
    matches = (_ROBOFLOW_NAME.match(os.path.basename(file)) for file in files)
    originals = {row: match[1] for row, match in enumerate(matches) if match}
    return _with_equal(originals, originals.__getitem__)


def _same_pixels(files: list[bytes]) -> Iterator[list[int]]:
    with ThreadPoolExecutor() as pool:
        thumbnails = np.array(list(pool.map(_thumbnail, files)), np.int16)
    # Only images of about the same brightness are compared, and their quadrants before the rest.
    quadrants = thumbnails.reshape(len(files), 2, 8, 2, 8, 3).mean((2, 4)).reshape(len(files), -1)
    order = np.argsort(quadrants.mean(1), kind="stable")
    quadrants = quadrants[order]
    ends = np.searchsorted(quadrants.mean(1), quadrants.mean(1) + 2)
    for first, end in enumerate(ends.tolist()):
        is_near = np.abs(quadrants[first:end] - quadrants[first]).max(1) <= _MAX_DIFFERENCE / 2
        rows = order[first:end][is_near]
        differences = np.abs(thumbnails[rows] - thumbnails[order[first]]).max((1, 2, 3))
        yield rows[differences <= _MAX_DIFFERENCE].tolist()


def _thumbnail(file: bytes) -> np.ndarray:
    try:
        return ImageFile.open(os.fsdecode(file)).pixels(_THUMBNAIL)
    except BrokenImage:  # training and evaluation report it
        return np.zeros((*_THUMBNAIL, 3), np.uint8)


def _connected(count: int, sets: Iterable[list[int]]) -> np.ndarray:
    """A number for each row, which is the same for rows that a chain of `sets` links."""
    parents = list(range(count))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for first, *others in sets:
        for other in others:
            parents[root(other)] = root(first)
    return np.array([root(row) for row in range(count)], np.int64)
