"""Writing files so that a kill or a full disk never leaves half of one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def _draft_name(path: Path) -> Path:
    return path.with_name(f".longtail-{path.name[-55:]}.partial")  # within 255 bytes


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A hidden name beside `path`, to write to and then rename. What is left there is deleted."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_name(path)
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def draft_folder(path: Path) -> Iterator[Path]:
    """The same as an empty folder, for libraries that need a file's real name or suffix."""
    draft = _draft_name(path)
    shutil.rmtree(draft, ignore_errors=True)  # left by a kill
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft)


@contextmanager
def synced(path: Path, mode: str = "wb") -> Iterator[BinaryIO]:
    """An open file whose content is on the disk when the block ends."""
    with path.open(mode) as file:
        yield file  # type: ignore[misc]
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is whole and on the disk.

    It replaces whatever is there, so it is for caches. In a user's folder, use `Outputs.write`.
    """
    with draft_of(path) as draft:
        with synced(draft) as file:
            yield file
        draft.replace(path)


def cache_folder() -> Path:
    """Where to keep what is slow to make and safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longtail"
