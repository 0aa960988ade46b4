"""A frozen backbone's outputs on disk, by a digest of its weights and its input."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from longtail.files import atomic_write, cache_folder

logger = logging.getLogger(__name__)

MAX_BYTES = 20 * 2**30
MAX_SHARE_OF_DISK = 0.25  # of the space that would be free without it


class FeatureCache:
    """When it is full, it drops what earlier commands used, oldest first, and then stops growing.

    Dropping its own entries would gain nothing, as every epoch asks for them all.
    """

    def __init__(self, folder: Path, max_bytes: int = MAX_BYTES) -> None:
        self.folder, self.max_bytes = folder, max_bytes
        self._opened = time.time()
        self.seconds_computing = 0.0
        self._misses = self._bytes_computed = self._room = 0
        self._limit, self._is_full = max_bytes, False
        self._seen: set[str] = set()

    def get(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        path = self.folder / f"{key}.npz"
        self._seen.add(key)
        # An entry that is absent, or that fails its checksum, is computed again.
        with suppress(OSError, EOFError, ValueError, KeyError, BadZipFile), np.load(path) as saved:
            features = torch.from_numpy(saved["features"])
            os.utime(path)
            return features
        start, features = time.monotonic(), compute()
        try:
            if self._reserve(features.nbytes):
                with atomic_write(path) as file:
                    np.savez(file, features=features.numpy())
        except FileNotFoundError:  # another run saved or dropped the same entry meanwhile
            pass
        except OSError as error:
            logger.warning(f"Cannot cache features in {self.folder} ({error}), which is slower.")
            self._is_full, self._limit = True, 0
        self.seconds_computing += time.monotonic() - start
        self._misses += 1
        self._bytes_computed += features.nbytes
        return features

    def seconds_to_come(self, images: float, draws: float) -> float:
        """What it will spend computing, while a set of `images` is drawn from so often."""
        if not self._misses:
            return 0
        kept = min(self._limit / (images * self._bytes_computed / self._misses), 1)
        unseen = min(max(images - len(self._seen), 0), draws)
        absent = unseen * min(self._misses / len(self._seen), 1)
        return (kept * absent + (1 - kept) * draws) * self.seconds_computing / self._misses

    def _reserve(self, size: int) -> bool:
        if not self._misses:
            logger.info(f"Caching features in {self.folder}. An image is slow only the first time.")
        if self._room < size and not self._is_full:
            self._room = self._make_room(size)
            self._is_full = self._room < size
            if self._is_full:
                logger.info(f"{self.folder} is full, so further features are computed each time.")
        self._room -= size
        return not self._is_full

    def _make_room(self, size: int) -> int:
        """Takes a hundredth of the limit at a time, since other runs may share the folder."""
        self.folder.mkdir(parents=True, exist_ok=True)
        stats = [(entry.stat(), entry.path) for entry in os.scandir(self.folder)]
        used = sum(stat.st_size for stat, _ in stats)
        free = shutil.disk_usage(self.folder).free
        self._limit = limit = min(self.max_bytes, int((used + free) * MAX_SHARE_OF_DISK))
        wanted = max(size, limit // 100)
        for stat, path in sorted(stats, key=lambda entry: entry[0].st_mtime):
            if used + wanted <= limit or stat.st_mtime >= self._opened:
                break
            os.unlink(path)
            used -= stat.st_size
        return min(wanted, limit - used)


_active: ContextVar[FeatureCache | None] = ContextVar("feature_cache", default=None)


def active_cache() -> FeatureCache | None:
    return _active.get()


@contextmanager
def caching_features() -> Iterator[None]:
    """For work on images that will be seen again: those of a dataset, not of a camera."""
    token = _active.set(FeatureCache(cache_folder() / "features"))
    try:
        yield
    finally:
        _active.reset(token)
