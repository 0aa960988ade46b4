"""Where a YOLO dataset keeps its class names, and which folders or lists are its splits."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import msgspec

from longtail.data.formats.label_files import read_bounded, read_lines
from longtail.data.formats.listing import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    SPLIT_WORDS,
    Listing,
    ends_of,
    split_word,
)
from longtail.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
NAMES_FILES = ("/classes.txt", ".names", "/_darknet.labels")


@dataclass
class Description:
    """A data.yaml, or a file of class names."""

    path: str
    names: dict[int, str]
    entries: dict[str, list[str]] = field(default_factory=dict)
    """Each split's folders of images and lists of images, as the file spells them."""
    base: str = ""
    has_keypoints: bool = False


def is_data_yaml(path: str) -> bool:
    if not path.lower().endswith(YAML_SUFFIXES):
        return False
    keys = re.findall(rb"(?:^\W*|[\r\n{,][ \"']*)(names|nc|train)[\"']? *:", ends_of(path))
    return b"names" in keys or {b"nc", b"train"} <= set(keys)


def read_description(path: str) -> Description:
    if not path.lower().endswith(YAML_SUFFIXES):
        return _read_names(path)
    import yaml  # slow to import, and most commands need none

    try:  # BaseLoader keeps every value as text, so that a class called "no" is not False
        content = yaml.load(read_bounded(path), yaml.BaseLoader)
        names = content.get("names") or [str(n) for n in range(min(int(content["nc"]), 10**5))]
        if isinstance(names, str):
            names = read_lines(str(Path(path).parent / names))
        names = dict(enumerate(names)) if isinstance(names, list) else names
        entries = {}
        for key, value in content.items():
            if (split := split_word(key)) and key.lower() in SPLIT_WORDS[split] and value:
                entries[split] = [value] if isinstance(value, str) else value
        return Description(
            path,
            msgspec.convert(names, dict[int, str], strict=False),
            msgspec.convert(entries, dict[str, list[str]]),
            msgspec.convert(content.get("path", ""), str),
            "kpt_shape" in content,
        )
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{path} is not a YOLO dataset's yaml file: {reason}.") from error


def _read_names(path: str) -> Description:
    """Darknet keeps its lists of images, train.txt and valid.txt, beside the names."""
    names = {number: name for number, name in enumerate(read_lines(path)) if name.strip()}
    entries = {
        split: [name]
        for split, words in SPLIT_WORDS.items()
        for word in words
        for name in (f"{word}.txt", f"{word.title()}.txt")
        if Path(path).with_name(name).is_file()
    }
    return Description(path, names, entries)


def descriptions(listing: Listing) -> list[str]:
    """The files that name the classes: yaml files if there are any, and the nearest first."""
    nearby = [listing.files(*YAML_SUFFIXES, *NAMES_FILES)]
    # One part of a dataset, such as its folder `train`, has its names further up.
    for folder in () if listing.file else (Path(listing.root), *Path(listing.root).parents):
        nearby.append([os.path.join(folder, name) for name in sorted(_names_in(folder))])
        if not (split_word(folder.name) or folder.name.lower() in IMAGE_FOLDERS | LABEL_FOLDERS):
            break
    for paths in nearby:
        if found := list(filter(is_data_yaml, paths)):
            depth = min(path.count("/") for path in found)
            return [path for path in found if path.count("/") == depth]
        if found := [path for path in paths if path.lower().endswith(NAMES_FILES)]:
            return found
    return []


def _names_in(folder: Path) -> list[str]:
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    return [name for name in names if not name.startswith(".")]


def locate(entry: str, description: Description) -> str | None:
    """The folder or list that an entry means.

    Roboflow writes ../train/images for a folder beside the file, CVAT puts data/ before its paths,
    and many files keep the folders of another machine. So leading folders may be dropped.
    """
    home, path = Path(description.path).parent, PurePosixPath(entry.strip().replace("\\", "/"))
    base = PurePosixPath(description.base.replace("\\", "/"))
    candidates = [home / base / path, home / path, home / base.name / path]
    if path.parts[:1] == ("..",):
        candidates.insert(0, home.joinpath(*path.parts[1:]))
    # The split's own folder must stay, or valid/images would be taken for images.
    named = [n for n, part in enumerate(path.parts) if split_word(PurePosixPath(part).stem)]
    last = named[-1] if named else len(path.parts) - 1
    candidates += [home.joinpath(*path.parts[start:]) for start in range(1, last + 1)]
    return next((os.path.normpath(path) for path in candidates if os.path.exists(path)), None)


def unlisted_splits(train: str, listed: set[str]) -> dict[str, list[str]]:
    """The folders that are named like the training folder, such as test/images."""
    parts, found = Path(train).parts, {}
    for place in range(max(len(parts) - 2, 0), len(parts)):
        if parts[place] in SPLIT_WORDS["train"]:
            for split in SPLIT_WORDS.keys() - listed:
                for word in SPLIT_WORDS[split]:
                    if (folder := Path(*parts[:place], word, *parts[place + 1 :])).is_dir():
                        found[split] = [str(folder)]
    return found
