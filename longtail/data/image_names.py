"""Finding the file that an annotation's image name means, however an exporter spelt it."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from longtail.data.images import IMAGE_SUFFIXES
from longtail.data.store import Store
from longtail.data.walking import walk

# Label Studio puts a hash before an uploaded file's name, and COCO 2014 its split.
_ADDED_PREFIX = re.compile(r"^(?:[0-9a-f]{8}(?:-[0-9a-f-]{27})?(?:-|__?)|coco_[a-z]+2014_)")


def image_folder(store: Store, candidates: Sequence[Path]) -> Path:
    """The first candidate that holds a few of the store's images, or else the last."""
    rows = sorted({0, len(store) // 2, len(store) - 1})
    names, urls = ([os.fsdecode(n) for n in c[rows]] for c in (store.file_names, store.url_names))
    for spelling in (names, urls, [posixpath.basename(name) for name in names]):
        for folder in candidates:
            if all(os.path.isfile(folder / name) for name in spelling):
                return folder
    return candidates[-1]


def find_images(store: Store, root: Path) -> tuple[np.ndarray, list[str]]:
    """Each image's path, and the names of those that are not there.

    LVIS names its images by URL, and exports keep the folders of the machine they were made on.
    So all names are tried whole, then as in the URL, then without their folders. If no one rule
    finds them all, the folders under `root` are searched.
    """
    prefix = os.fsencode(root) + b"/"

    @cache
    def names_in(folder: bytes) -> list[bytes]:
        path = os.path.join(prefix, folder)
        return [folder + name for name in os.listdir(path)] if os.path.isdir(path) else []

    best: tuple[list[bytes], list[bytes], list[int]] | None = None
    for drop_folders in (False, True):
        for column in (store.file_names, store.url_names):
            names = whole = column.tolist()
            if drop_folders:
                names = [name.rpartition(b"/")[2] for name in whole]
            if not any(names) or (drop_folders and len(set(names)) < len(set(whole))):
                continue
            folders = {name[: name.rfind(b"/") + 1] for name in names}
            present = {name for folder in folders for name in names_in(folder)}
            lost = [row for row, name in enumerate(names) if name not in present]
            if not lost:
                return np.array(_joined(prefix, names)), []
            if best is None or len(lost) < len(best[2]):
                best = whole, names, lost
    if best is None:
        return store.file_names, ["images with no file_name"] * len(store)
    return _search(root, best[0], _joined(prefix, best[1]), best[2])


def _joined(prefix: bytes, names: list[bytes]) -> list[bytes]:
    return [name if name[:1] == b"/" else prefix + name for name in names]


def _search(
    root: Path, names: list[bytes], paths: list[bytes], lost: list[int]
) -> tuple[np.ndarray, list[str]]:
    """Fills in the `lost` rows of `paths`, from the files that no other row has."""
    wanted = [names[row].decode(errors="surrogateescape") for row in lost]
    files = [file for file in walk(str(root)) if file.lower().endswith(IMAGE_SUFFIXES)]
    if not files:
        return np.array(paths), wanted
    found = {os.path.normpath(os.fsdecode(path)) for path in set(paths) - {paths[r] for r in lost}}
    files = [file for file in files if os.path.normpath(file) not in found]
    # Where a name's own folder holds other images, its namesake elsewhere is a different image.
    homes, missing = {os.path.dirname(path) for path in found}, []
    for row, name, matches in zip(lost, wanted, match_names(wanted, files), strict=True):
        if matches and "/" in name:
            home = os.path.dirname(os.path.normpath(os.path.join(root, name)))
            if home in homes:
                matches = [
                    m for m in matches if os.path.dirname(os.path.normpath(files[m])) == home
                ]
        if len(matches) == 1:
            paths[row] = os.fsencode(files[matches[0]])
        elif matches:
            missing.append(f"{name} (it could be {files[matches[0]]} or {files[matches[1]]})")
        else:
            missing.append(name)
    return np.array(paths), missing


def match_names(names: Sequence[str], files: Sequence[str]) -> list[list[int]]:
    """For each name, the places in `files` of those that it fits best.

    The closest spelling of the file's name wins, and then the most folders in common. A file that
    two different names fit equally well is given to neither.
    """
    if not files:
        return [[] for _ in names]
    index = defaultdict(list)
    for place, file in enumerate(files):
        for key in enumerate(_spellings(file)):
            index[key].append(place)

    best: dict[str, tuple[tuple[int, int], list[int]]] = {}
    for name in set(names):
        for looseness, spelling in enumerate(_spellings(name)):
            if places := index.get((looseness, spelling)):
                shared = [_folders_in_common(name, files[place]) for place in places]
                most = max(shared)
                closest = [place for place, n in zip(places, shared, strict=True) if n == most]
                best[name] = (looseness, -most), closest
                break
    claims = defaultdict(list)
    for rank, places in best.values():
        if len(places) == 1:
            claims[places[0]].append(rank)
    for name, (rank, places) in list(best.items()):
        if len(places) == 1 and sum(other <= rank for other in claims[places[0]]) > 1:
            del best[name]
    return [best[name][1] if name in best else [] for name in names]


def _spellings(path: str) -> Iterator[str]:
    """The file's name, and ever looser forms of it."""
    yield posixpath.basename(path)
    name = posixpath.basename(_plain_path(path))
    yield name
    yield (name := _ADDED_PREFIX.sub("", name).replace(" ", "_"))
    yield posixpath.splitext(name)[0] if name.endswith(IMAGE_SUFFIXES) else name


def _plain_path(path: str) -> str:
    """Without a URL's escapes and query, and without differences of case or of Unicode form."""
    path = path.partition("?d=")[2] or path  # Label Studio's local files
    path = unquote(path.partition("?")[0] if "://" in path else path).replace("\\", "/")
    return unicodedata.normalize("NFC", path).casefold().strip()


def _folders_in_common(first: str, second: str) -> int:
    folders = [_plain_path(path).split("/")[-2::-1] for path in (first, second)]
    return sum(takewhile(bool, map(str.__eq__, *folders)))
