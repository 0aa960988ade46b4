"""Listing the files under a dataset's folder."""

import os
from collections.abc import Iterator

MAX_DEPTH = 8
_ARCHIVE_LITTER = "__MACOSX"
# A run or predictions inside a dataset's folder are no part of the dataset.
_RUN_FILES = {"run.json", ".longtail-train"}
_PREDICT_OUTPUT = ("predictions.json", "pictures", "yolo")


def walk(folder: str) -> Iterator[str]:
    """The paths of the files under `folder`, in order, but for hidden ones and longtail's output.

    Links are followed, and a link to a folder that contains it is not.
    """
    return _walk(folder, ())


def _walk(folder: str, parents: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents or len(parents) > MAX_DEPTH:
        return
    try:
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    names = {name for name, _ in entries}
    if parents and names & _RUN_FILES:
        return
    skipped = _PREDICT_OUTPUT if "predictions.json" in names else ()
    prefix = os.path.join(folder, "")
    for name, is_folder in entries:
        if name.startswith(".") or name == _ARCHIVE_LITTER or name in skipped:
            continue
        if is_folder:
            yield from _walk(prefix + name, (*parents, real))
        else:
            yield prefix + name
