"""Short fingerprints that identify weights, annotations and images by their content."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zlib import crc32

import msgspec
import numpy as np
import torch
from torch import Tensor

from longtail.data.datasets import Dataset
from longtail.data.store import Store

MAX_MASKS = 20_000  # reading all of LVIS's would double the time that it takes to open


def digest_of_weights(state: Mapping[str, Tensor]) -> str:
    tensors = (state[name].detach().cpu().contiguous().flatten() for name in sorted(state))
    return _digest(tensor.view(torch.uint8).numpy() for tensor in tensors)


def digest_of_test_annotations(store: Store) -> str:
    """Covers all that scores and saved predictions depend on, the file's own ids included."""
    categories = msgspec.json.encode([(c.id, c.name, c.frequency) for c in store.categories])
    images = (store.image_ids, store.sizes, store.object_starts)
    checked = (store.negatives, store.negative_starts)
    partly_checked = (store.not_exhaustive, store.not_exhaustive_starts)
    objects = (store.category, store.boxes, store.areas, store.crowd)
    masks = (store.masks, store.mask_starts)
    return _digest([categories, *images, *checked, *partly_checked, *objects, *masks])


def digest_of_files(paths: np.ndarray) -> str:
    def checksum(path: bytes) -> int:
        return crc32(Path(os.fsdecode(path)).read_bytes())

    with ThreadPoolExecutor() as pool:
        return _digest([np.fromiter(pool.map(checksum, paths.tolist()), np.uint32)])


def digest_of_training_annotations(datasets: Sequence[Dataset]) -> str:
    """Covers what training learns from: which image has which objects, of which class, and where.

    It ignores paths, ids, the order of the records, and how the numbers were written.
    """
    return _unordered(np.concatenate([_keys_of(dataset) for dataset in datasets]))


def digest_of_labelled_images(paths: np.ndarray, class_names: Sequence[str]) -> str:
    """Of images that have one class each, by their file names."""
    return _unordered(_mix(_name_keys(paths), _text_keys(map(str.encode, class_names))))


def _keys_of(dataset: Dataset) -> np.ndarray:
    """One number for each image, and one for each object."""
    store = dataset.store
    images = _mix(_name_keys(dataset.paths), *dataset.sizes.T)
    classes = _text_keys(category.name.encode() for category in store.categories)
    boxes = np.rint(store.boxes * 100).astype(np.int64)
    has_mask = np.diff(store.mask_starts) > 0
    objects = _mix(
        images[store.object_images], classes[store.category], *boxes.T, store.crowd, has_mask
    )
    # The sample depends on the objects' keys, and so not on their order.
    period = np.uint64(np.count_nonzero(has_mask) // MAX_MASKS + 1)
    sample = np.flatnonzero(has_mask & (objects % period == 0))
    masks = _text_keys(msgspec.msgpack.encode(store.mask(row)) for row in sample.tolist())
    objects[sample] = _mix(objects[sample], masks)
    return np.concatenate([images, objects])


def _name_keys(paths: np.ndarray) -> np.ndarray:
    return _text_keys(path.rpartition(b"/")[2] for path in paths.tolist())


def _text_keys(texts: Iterable[bytes]) -> np.ndarray:
    return np.fromiter(map(crc32, texts), np.uint64)


def _mix(*columns: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row of whole numbers."""
    keys = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        keys += column.astype(np.uint64)
        keys *= np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(32)
    return keys


def _unordered(keys: np.ndarray) -> str:
    return f"{keys.sum():016x}"


def _digest(parts: Iterable[bytes | np.ndarray]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else np.ascontiguousarray(part).data)
    return digest.hexdigest()[:16]
