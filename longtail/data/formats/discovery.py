"""From a dataset's name to its format and its splits.

A name is a path, which `:FORMAT`, `:SPLIT` or both may follow: `data.zip:voc:val`.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

from longtail.data.formats.archive import unpacked
from longtail.data.formats.base import DATASET_FORMAT_REGISTRY, Format, Split
from longtail.data.formats.coco import coco_split, split_in
from longtail.data.formats.held_out import HeldOut
from longtail.data.formats.listing import SPLIT_WORDS, Listing
from longtail.data.formats.yolo_layout import YAML_SUFFIXES, is_data_yaml
from longtail.errors import UserError

_ORDER = ("train", "val", "test")


def is_dataset(name: str | Path) -> bool:
    """Whether `name` means files that hold a dataset, and not a config or a registered dataset."""
    path, _ = parse_name(name)
    if path.is_dir():
        catalog = sys.modules.get("detectron2.data.catalog")  # if not imported, it is empty
        return catalog is None or str(name) not in catalog.DatasetCatalog
    if path.suffix.lower() in YAML_SUFFIXES:
        return path.is_file() and is_data_yaml(str(path))
    return path.suffix.lower() in (".json", ".zip") or (path.is_file() and path.suffix != ".py")


def parse_name(name: str | Path) -> tuple[Path, list[str]]:
    """The path, and the words that follow it. A path that exists may hold colons of its own."""
    parts = os.path.expanduser(name).split(":")
    for end in range(len(parts), max(len(parts) - 3, 0), -1):
        if os.path.exists(path := ":".join(parts[:end])):
            return Path(path), parts[end:]
    return Path(":".join(parts)), []


def find_splits(name: str | Path, image_root: str | Path = "") -> list[Split]:
    """The splits that `name` means, with train, val and test first."""
    path, words = parse_name(name)
    if not path.exists():
        raise UserError(f"The dataset {path} does not exist.")
    formats = dict(DATASET_FORMAT_REGISTRY)
    if words and words[0] in formats:
        formats, words = {words[0]: formats[words[0]]}, words[1:]
    image_root = os.path.abspath(os.path.expanduser(image_root)) if image_root else ""
    if path.is_file() and HeldOut.is_in(path):
        saved = HeldOut.read(path)
        splits = saved.divide(find_split(saved.dataset, image_root or saved.image_root))
    else:
        splits = _read_by_one_format(path, image_root, formats)
    if words:
        wanted = next((s for s, own in SPLIT_WORDS.items() if words[0] in own), ":".join(words))
        if wanted not in (names := [split.name for split in splits]):
            raise UserError(f"{path} has no split {wanted}. It has {', '.join(names)}.")
        splits = [split for split in splits if split.name == wanted]
    by_name: dict[str, Split] = {}
    for split in splits:
        if (first := by_name.setdefault(split.name, split)) is not split:
            raise UserError(
                f"Both {first.origin} and {split.origin} could be the {split.name} split of "
                f"{path}. Give the one that you mean."
            )
    return sorted(splits, key=lambda s: (*_ORDER, s.name).index(s.name))


def _read_by_one_format(path: Path, image_root: str, formats: dict[str, Format]) -> list[Split]:
    is_zip = path.is_file() and path.suffix.lower() == ".zip"
    listing = Listing.of(os.path.abspath(unpacked(path) if is_zip else path), image_root)
    readings = {name: splits for name, find in formats.items() if (splits := find(listing))}
    if len(readings) > 1:
        found = " and as ".join(f"{name} ({own[0].origin})" for name, own in readings.items())
        choices = " or ".join(f"{path}:{name}" for name in readings)
        raise UserError(f"{path} can be read as {found}. Give {choices}.")
    if readings:
        return [replace(split, format=name) for name, own in readings.items() for split in own]
    if listing.file and path.suffix.lower() not in (*YAML_SUFFIXES, ".txt", ".xml"):
        return [coco_split(split_in(path.stem) or "train", path, image_root)]
    raise UserError(
        f"{path} has no annotations in any of these formats: {', '.join(formats)}. "
        "Export it in one of them."
    )


def find_split(name: str | Path, image_root: str | Path = "") -> Split:
    """The split that `name` means, which must be one."""
    first, *others = find_splits(name, image_root)
    if others:
        choices = ", ".join(f"{name}:{split.name}" for split in (first, *others))
        raise UserError(f"{name} has several splits. Give one of {choices}.")
    return first


def split_name(name: str | Path, role: str, image_root: str | Path = "") -> str:
    """The name of the split to train on or to evaluate on, as `role` is "train" or "val".

    It is `name` itself for a registered dataset, and for a dataset of one split.
    """
    if not is_dataset(name) or not parse_name(name)[0].exists():
        return str(name)
    names = [split.name for split in find_splits(name, image_root)]
    if len(names) == 1:
        return str(name)
    for split in ("train",) if role == "train" else ("val", "test"):
        if split in names:
            return f"{name}:{split}"
    choices = ", ".join(f"{name}:{split}" for split in names)
    raise UserError(f"{name} has no {role} split. Give one of {choices}.")
