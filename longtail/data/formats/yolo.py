"""YOLO: one text file for each image, with a line for each box or polygon, in fractions."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from longtail.data.formats import yolo_layout
from longtail.data.formats.base import DATASET_FORMAT_REGISTRY, Records, Split
from longtail.data.formats.label_files import common_folder, read_lines
from longtail.data.formats.listing import Listing, counterparts, ends_of, key_of
from longtail.data.formats.yolo_layout import NAMES_FILES, Description, locate, read_description
from longtail.data.images import BrokenImage, Size, image_size
from longtail.data.records import AnnotationFile
from longtail.errors import UserError, some

_LABEL_LINE = re.compile(rb"\W*\d[\d.]*(?:[ \t,;]+[-+\d.,e]+){4}")
_MAX_FRACTION = 2  # a box may overshoot its image, but anything larger is in pixels
# A damaged image has no size to scale by. It is named, and skipped or refused, when it is decoded.
_SIZE_OF_BROKEN_IMAGE = 1000, 1000


@DATASET_FORMAT_REGISTRY.register()
def yolo(listing: Listing) -> list[Split]:
    paths = yolo_layout.descriptions(listing)
    is_inside = bool(paths) and paths[0] in listing.files("")
    if listing.file:
        if not paths:
            return []
        listing = Listing.of(os.path.dirname(listing.file), listing.image_root)
    described = [read_description(path) for path in paths]
    if len(described) > 1 and yolo_layout.is_data_yaml(paths[0]):
        first, *others = described
        if other := next((d for d in others if not _mean_the_same(d, first)), None):
            raise UserError(f"Both {first.path} and {other.path} describe a dataset. Give one.")
    parts = _listed_parts(listing, described[0]) if is_inside else {}
    parts = parts or _parts_by_folder(listing, described)
    # An image with a file of the same name, and a classes.txt, also occur in other formats.
    if not any(_is_label(label) for part in parts.values() for label in part.labels):
        return []
    return [part.as_split(name) for name, part in parts.items()]


def _mean_the_same(first: Description, second: Description) -> bool:
    same_folder = os.path.dirname(first.path) == os.path.dirname(second.path)
    return same_folder and (first.names, first.entries) == (second.names, second.entries)


def _is_label(path: str) -> bool:
    return _LABEL_LINE.match(ends_of(path)) is not None


@dataclass(frozen=True)
class _Part:
    """The files of one split. Images with no label file have no objects, as in Ultralytics."""

    listing: Listing
    labels: list[str]
    images: list[str]
    descriptions: Sequence[Description]
    absent_splits: int = 0

    def as_split(self, name: str) -> Split:
        files = [*self.labels, *self.listing.images, *(d.path for d in self.descriptions)]
        origin = common_folder(self.labels or self.images)
        return Split(name, origin, files, self.read, [Path(self.listing.root)])

    @cached_property
    def description(self) -> Description | None:
        """The one nearest to the labels, as labelImg writes a classes.txt in every folder."""
        if not self.descriptions:
            return None
        folder = common_folder(self.labels or self.images)
        nearness = [len(os.path.commonpath([folder, d.path])) for d in self.descriptions]
        first, *others = (
            d for d, n in zip(self.descriptions, nearness, strict=True) if n == max(nearness)
        )
        if other := next((d for d in others if d.names != first.names), None):
            raise UserError(f"{first.path} and {other.path} name the classes differently.")
        return first

    def read(self) -> AnnotationFile:
        records, used = Records(), set()
        label_of = self._pair(records)
        for image in dict.fromkeys([*label_of, *self.images]):
            try:
                size = image_size(image)
            except BrokenImage:
                size = _SIZE_OF_BROKEN_IMAGE
            records.add_image(self.listing.name_of(image), size)
            if image not in label_of:
                records.repairs["images with no label file, taken to have no objects"] += 1
                continue
            for number, line in enumerate(read_lines(label_of[image]), 1):
                try:
                    if (fields := line.split()) and not line.startswith("#"):
                        used.add(self._add(fields, size, records))
                except ValueError as error:
                    raise UserError(f"{label_of[image]}, line {number}: {error}.") from error
        records.repairs["val splits that are listed and do not exist, left out"] = (
            self.absent_splits
        )
        if self.description:
            return records.file(self.description.names)
        records.repairs["classes named by number, with no data.yaml or classes.txt"] = len(used)
        return records.file({label: str(label) for label in sorted(used)})

    def _pair(self, records: Records) -> dict[str, str]:
        label_of: dict[str, str] = {}
        orphans = []
        for label in self.labels:
            if (image := self.listing.image_of(label)) is None:
                orphans += [label] if _is_label(label) else []
            elif label_of.setdefault(image, label) != label:
                raise UserError(f"Both {label_of[image]} and {label} label {image}. Remove one.")
        if len(orphans) > len(label_of):
            raise UserError(
                f"{len(orphans):,} label files have no image: {some(orphans, 3)}. YOLO labels need "
                "their images' sizes. --images or DATASETS.IMAGE_ROOT says where the images are."
            )
        records.repairs["label files with no image, left out"] = len(orphans)
        return label_of

    def _add(self, fields: list[str], size: Size, records: Records) -> int:
        """Adds one line's object, and returns its class."""
        description, (height, width) = self.description, size
        try:
            label, *values = map(float, fields)
        except ValueError as error:
            raise ValueError(f"it must be numbers between spaces ({error})") from error
        if len(values) < 4 or not label.is_integer() or label < 0:
            raise ValueError("it must be a class's number, then x, y, width, height or a polygon")
        if description and label not in description.names:
            raise ValueError(
                f"class {label:g} is not among the {len(description.names)} in "
                f"{description.path}, which are numbered from 0"
            )
        # What follows a box, or is left over from a polygon, is a score, a track or keypoints.
        is_box = len(values) < 6 or (description is not None and description.has_keypoints)
        del values[4 if is_box else len(values) // 2 * 2 :]
        if max(values) > _MAX_FRACTION:
            raise ValueError(f"{max(values):g} is not a fraction of the image's width or height")
        if is_box:
            x, y, w, h = values
            corners = (x - w / 2) * width, (y - h / 2) * height
            records.add_object(int(label), (*corners, (x + w / 2) * width, (y + h / 2) * height))
        else:
            values[::2] = [round(x * width, 3) for x in values[::2]]
            values[1::2] = [round(y * height, 3) for y in values[1::2]]
            records.add_object(int(label), mask=[values])
        return int(label)


def _label_files(listing: Listing) -> list[str]:
    return [path for path in listing.files(".txt") if not path.lower().endswith(NAMES_FILES)]


def _parts_by_folder(listing: Listing, described: list[Description]) -> dict[str, _Part]:
    """The images are those in any folder where one has a label file."""
    image_of = {label: listing.image_of(label) for label in _label_files(listing)}
    labels = [label for label, image in image_of.items() if image or _is_label(label)]
    by_split, parts = listing.by_split(labels), {}
    paired = set(image_of.values())
    taken: set[str] = set()
    for name, own in sorted(by_split.items(), key=lambda item: item[0] != "train"):
        folders = {os.path.dirname(image) for label in own if (image := image_of[label])} - taken
        unlabelled = [
            i for i in listing.images if i not in paired and os.path.dirname(i) in folders
        ]
        parts[name] = _Part(listing, own, unlabelled, described)
        taken |= folders
    return parts


def _listed_parts(listing: Listing, description: Description) -> dict[str, _Part]:
    """The splits that the description lists, or none if its training images are not there."""
    located = {
        split: [locate(entry, description) for entry in entries]
        for split, entries in description.entries.items()
    }
    found = {split: list(filter(None, paths)) for split, paths in located.items() if any(paths)}
    if "train" not in found:
        return {}
    for split in found:
        if None in located[split]:
            entry = description.entries[split][located[split].index(None)]
            raise UserError(f"{description.path} lists {entry}, which is not there.")
    # A file that gives the training images for validation too has no validation split.
    found = {s: paths for s, paths in found.items() if s == "train" or paths != found["train"]}
    found |= yolo_layout.unlisted_splits(found["train"][0], set(found))
    parts = {split: _listed_part(listing, description, paths) for split, paths in found.items()}
    parts = {split: part for split, part in parts.items() if part.labels or part.images}
    if "train" not in parts:
        return {}
    absent = int("val" in located and not any(located["val"]) and "val" not in parts)
    return parts | {"train": replace(parts["train"], absent_splits=absent)}


def _listed_part(listing: Listing, description: Description, paths: list[str]) -> _Part:
    whole = [path for path in paths if os.path.isdir(path)]
    homes: dict[str, str | None] = {}
    listed = set()
    for path in sorted(set(paths) - set(whole)):
        for line in filter(None, map(str.strip, read_lines(path, limit=2**30))):
            folder, name = posixpath.split(line.replace("\\", "/"))
            if folder not in homes:
                homes[folder] = locate(folder, replace(description, path=path))
                homes[folder] = homes[folder] or locate(folder, description)
            if homes[folder] is None:
                return _Part(listing, [], [], [description])
            listed.add(key_of(f"{homes[folder]}/{name}"))
    folders = [*whole, *filter(None, homes.values())]
    folders += [twin for folder in folders for twin in counterparts(folder)]
    own = Listing(listing.root, folders, listing.image_root)
    prefixes = tuple(f"{path}/" for folder in whole for path in (folder, *counterparts(folder)))

    def members(files: list[str]) -> list[str]:
        return [file for file in files if file.startswith(prefixes) or key_of(file) in listed]

    return _Part(own, members(_label_files(own)), members(own.images), [description])
