"""A dataset's files, and what their paths say: the split, and which image a label file is for."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

from longtail.data.image_names import match_names
from longtail.data.images import IMAGE_SUFFIXES
from longtail.data.walking import walk
from longtail.errors import UserError

SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
LABEL_FOLDERS = {"labels", "label", "annotations", "annotation", "anns", "ann", "xmls", "xml"}
_FILLER_WORDS = IMAGE_FOLDERS | LABEL_FOLDERS | {"data", "dataset", "set", "split", "v"}
_MASK_FOLDER = re.compile(r"/(?:Segmentation(?:Class|Object)|Masks)/")
_SNIFFED_BYTES = 2**16


class Listing:
    """The files that the user named as a dataset. Paths are absolute strings.

    Attributes:
        root: the folder that image names start from.
        file: the file that the user named, if it was not a folder or a zip.
        image_root: a folder that the user gave for the images, or "".
    """

    def __init__(
        self, root: str, folders: Sequence[str], image_root: str = "", file: str | None = None
    ) -> None:
        self.root, self.image_root, self.file = root, image_root, file
        self._folders = folders

    @classmethod
    def of(cls, path: str, image_root: str = "") -> Self:
        """A folder of images or of labels brings its counterpart: labels/val for images/val."""
        folder, file = (path, None) if os.path.isdir(path) else (os.path.dirname(path), path)
        folders = [folder, *counterparts(folder)]
        return cls(os.path.commonpath(folders), folders, image_root, file)

    @cached_property
    def _nearby(self) -> list[str]:
        return list(dict.fromkeys(path for folder in self._folders for path in walk(folder)))

    def files(self, *suffixes: str) -> list[str]:
        """The dataset's files whose names end in one of the lower-case `suffixes`."""
        paths = [self.file] if self.file else self._nearby
        return [path for path in paths if path.lower().endswith(suffixes)]

    def label_files(self, suffix: str, pattern: bytes) -> list[str]:
        """The files in whose start or end `pattern` is found.

        One file speaks for all in its folder that are named after images, as they may be many.
        """
        paths = self.files(suffix)
        if self.file:
            return [path for path in paths if re.search(pattern, ends_of(path))]
        folders, others = set(), set()
        for path in paths:
            folder, stem = folder_and_stem(path)
            is_for_image = stem in self._images_by_stem
            if not (is_for_image and folder in folders) and re.search(pattern, ends_of(path)):
                others.add(path)
                if is_for_image:
                    folders.add(folder)
        return [
            path
            for path, (folder, stem) in zip(paths, map(folder_and_stem, paths), strict=True)
            if path in others or (folder in folders and stem in self._images_by_stem)
        ]

    @cached_property
    def images(self) -> list[str]:
        paths = dict.fromkeys([*self._nearby, *(walk(self.image_root) if self.image_root else ())])
        return [
            path
            for path in paths
            if path.lower().endswith(IMAGE_SUFFIXES)
            and not _MASK_FOLDER.search(path, len(self.root))
        ]

    @cached_property
    def _images_by_stem(self) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for path in self.images:
            by_stem[folder_and_stem(path)[1]].append(path)
        return dict(by_stem)

    @cached_property
    def _labelled(self) -> set[tuple[tuple[str, str], str]]:
        return {(key_of(path), path.rpartition(".")[2]) for path in self._nearby}

    def image_of(self, label: str, stated_name: str = "") -> str | None:
        """The image that has the label file's stem. `stated_name` decides between several."""
        folder, stem = folder_and_stem(label)
        named, place = self._images_by_stem.get(stem, ()), _place(folder)
        found = [image for image in named if _place(image.rpartition("/")[0]) == place]
        if not found:  # elsewhere, unless it is in another split or has a label file of its own
            suffix, splits = label.rpartition(".")[2], (self.split_of(label), None)
            found = [
                image
                for image in named
                if (splits[0] is None or self.split_of(image) in splits)
                and (key_of(image), suffix) not in self._labelled
            ]
        if len(found) > 1:
            (closest,) = match_names([f"{folder}/{stem}"], found)
            found = [found[place] for place in closest] or found
        if len(found) > 1 and stated_name:
            (closest,) = match_names([stated_name], found)
            found = [found[place] for place in closest] or found
        if len(found) > 1:
            raise UserError(f"{label} could be for {found[0]} or for {found[1]}. Rename one.")
        return found[0] if found else None

    def name_of(self, path: str) -> str:
        """`path` relative to `root`, if it is inside."""
        return path.removeprefix(self.root + "/")

    def split_of(self, path: str) -> str | None:
        """The split that the innermost of the file's folders is named after, if any."""
        return _split_of_folder(self.name_of(path).rpartition("/")[0])

    def by_split(self, paths: Iterable[str]) -> dict[str, list[str]]:
        """Files in no split's folder are for training, unless a folder is."""
        groups: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            groups[self.split_of(path) or "other"].append(path)
        if "other" in groups and "train" not in groups:
            groups["train"] = groups.pop("other")
        return dict(groups)


def split_word(name: str) -> str | None:
    """The split that a name such as valid, train2017 or obj_Test_data ends by naming."""
    words = [word for word in re.findall("[a-z]+", name.lower()) if word not in _FILLER_WORDS]
    return next((split for split, own in SPLIT_WORDS.items() if words and words[-1] in own), None)


@lru_cache(2**12)
def _split_of_folder(folder: str) -> str | None:
    return next(filter(None, map(split_word, reversed(folder.split("/")))), None)


def folder_and_stem(path: str) -> tuple[str, str]:
    """The stem of a.jpg.txt is a, like that of a.jpg."""
    folder, _, name = path.rpartition("/")
    stem = name.rpartition(".")[0] or name
    return folder, stem.rpartition(".")[0] if stem.lower().endswith(IMAGE_SUFFIXES) else stem


def key_of(path: str) -> tuple[str, str]:
    """What an image and its label file share: images/val/a.jpg and labels/val/a.txt do."""
    folder, stem = folder_and_stem(path)
    return _place(folder), stem


@lru_cache(2**12)
def _place(folder: str) -> str:
    kinds = IMAGE_FOLDERS | LABEL_FOLDERS
    return "/".join(part for part in folder.split("/") if part.lower() not in kinds)


def counterparts(folder: str) -> list[str]:
    """The folders that have labels in place of images in their path, or the other way round."""
    path = Path(folder)
    for own in (path, *path.parents[:2]):
        for kind, other_kind in (IMAGE_FOLDERS, LABEL_FOLDERS), (LABEL_FOLDERS, IMAGE_FOLDERS):
            if own.name.lower() in kind and own.parent.is_dir():
                others = [p for p in own.parent.iterdir() if p.name.lower() in other_kind]
                twins = [other / path.relative_to(own) for other in sorted(others)]
                return [str(twin) for twin in twins if twin.is_dir()]
    return []


def ends_of(path: str | Path) -> bytes:
    """The start and the end of a file, which show its kind however large it is."""
    with open(path, "rb") as file:
        start = file.read(_SNIFFED_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - _SNIFFED_BYTES, len(start)))
        return (start + file.read()).replace(b"\0", b"")  # so that UTF-16 shows too
