"""Parses each annotation file once."""

import hashlib
import logging
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from longtail.data.building import build_store
from longtail.data.formats.coco import read_coco
from longtail.data.records import without_gc
from longtail.data.store import Store
from longtail.errors import UserError
from longtail.files import cache_folder

_LAYOUT_VERSION = 2  # raise it when the store or the reader's repairs change
_WORTH_CACHING = 2**20  # bytes

logger = logging.getLogger(__name__)


def load_store(path: str | Path) -> Store:
    """The file's annotations, mapped from the cache if this very file was read before."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise UserError(f"The annotation file {path} does not exist.")
    stat = path.stat()
    if stat.st_size < _WORTH_CACHING:
        return _parse(path)
    home = cache_folder() / "annotations" / _digest(str(path.resolve()))
    folder = home / _digest(_LAYOUT_VERSION, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if (cached := _open_if_whole(folder)) is not None:
        return cached

    store = _parse(path)
    try:
        for stale in home.glob("[!.]*"):
            if stale != folder or _open_if_whole(folder) is None:
                shutil.rmtree(stale, ignore_errors=True)
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=home) as partial:
            store.save(Path(partial))
            with suppress(OSError):  # another process got there first
                Path(partial).rename(folder)
        return Store.open(folder)
    except OSError as error:
        logger.warning(f"Cannot cache {path} in {home} ({error}); it will be parsed each time.")
        return store


@without_gc()
def _parse(path: Path) -> Store:
    return build_store(read_coco(path), str(path))


def _open_if_whole(folder: Path) -> Store | None:
    with suppress(OSError, ValueError, EOFError):
        return Store.open(folder)
    return None


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
