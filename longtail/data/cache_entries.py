"""Folders in the cache, each of which stands for one state of some files."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from longtail.files import cache_folder


def entry_folder(kind: str, identity: object, files: Sequence[str], version: int = 1) -> Path:
    """The folder for `identity` while `files` stay as they are. It need not exist yet.

    The time of a file's last change of status shows even an edit that restores its date.
    """
    state = hashlib.sha256(str(version).encode())
    for file in files:
        with suppress(FileNotFoundError):  # a dangling link
            stat = os.stat(file)
            state.update(repr((file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    home = hashlib.sha256(repr(identity).encode())
    return cache_folder() / kind / home.hexdigest()[:16] / state.hexdigest()[:16]


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """An empty folder that becomes `folder` once it is whole. Earlier states are deleted."""
    for stale in folder.parent.glob("[!.]*"):
        if stale != folder:
            shutil.rmtree(stale, ignore_errors=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as partial:
        yield Path(partial)
        with suppress(OSError):  # another process got there first
            Path(partial).rename(folder)
