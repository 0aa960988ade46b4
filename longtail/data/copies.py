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
_SIDE = 32  # of the thumbnails that are compared
_MAX_DIFFERENCE, _MAX_MEAN_DIFFERENCE = 24, 3  # between two copies' thumbnails, out of 255
_MAX_CANDIDATES = 8  # for each image, so that a fixed camera's frames are not all compared
_MAX_DECODED_IMAGES, _MAX_DECODED_BYTES = 20_000, 2**31


def shared_images(train_paths: np.ndarray, test_paths: np.ndarray) -> np.ndarray:
    """Whether each test image is a training image, or a copy of one.

    Pixels are compared only if the images are few enough to decode in a moment.
    """
    paths = np.concatenate([train_paths, test_paths])
    is_small = (
        len(paths) <= _MAX_DECODED_IMAGES
        and sum(map(os.path.getsize, paths.tolist())) <= _MAX_DECODED_BYTES
    )
    groups = copy_groups(paths, compare_pixels=is_small)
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
        decoded = list(pool.map(_thumbnail, files))
    usable = np.flatnonzero([thumbnail is not None for thumbnail in decoded])
    thumbnails = np.array([decoded[row] for row in usable], np.uint8)
    # The candidates have the same brightness, and the nearest colours in each quadrant.
    quadrants = thumbnails.reshape(-1, 2, _SIDE // 2, 2, _SIDE // 2, 3).mean((2, 4)).reshape(-1, 12)
    order = np.argsort(quadrants.mean(1), kind="stable")
    quadrants = quadrants[order].astype(np.float32)
    ends = np.searchsorted(quadrants.mean(1), quadrants.mean(1) + _MAX_MEAN_DIFFERENCE / 2)
    for first, end in enumerate(ends.tolist()):
        distances = np.abs(quadrants[first:end] - quadrants[first]).max(1)
        near = np.flatnonzero(distances <= _MAX_MEAN_DIFFERENCE)
        rows = order[first + near[np.argsort(distances[near], kind="stable")[:_MAX_CANDIDATES]]]
        gaps = np.abs(thumbnails[rows].astype(np.int16) - thumbnails[order[first]])
        is_copy = gaps.max((1, 2, 3)) <= _MAX_DIFFERENCE
        is_copy &= gaps.mean((1, 2, 3)) <= _MAX_MEAN_DIFFERENCE
        yield usable[rows[is_copy]].tolist()


def _thumbnail(file: bytes) -> np.ndarray | None:
    try:
        return ImageFile.open(os.fsdecode(file)).pixels((_SIDE, _SIDE))
    except BrokenImage:  # training and evaluation report it
        return None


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
