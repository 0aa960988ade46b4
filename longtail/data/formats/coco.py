"""COCO's and LVIS's JSON."""

import os
import re
from functools import partial
from pathlib import Path

from longtail.data.formats.base import DATASET_FORMAT_REGISTRY, Split
from longtail.data.formats.listing import (
    LABEL_FOLDERS,
    SPLIT_WORDS,
    Listing,
    ends_of,
    split_word,
)
from longtail.data.records import AnnotationFile, read_json
from longtail.errors import UserError

_PATTERN = rb'(?s)\A[^[{]*\{(?!.*"imagePath").*?"(?:(?:images|annotations)"\s*:\s*\[|image_id")'
# JSON files that are mistaken for COCO's instances, by a pattern that each has.
_OTHER_KINDS = {
    rb'"segments_info"': "is a COCO panoptic file, whose masks are in PNG files. Use the "
    "instances file of the same images, or convert it with panopticapi",
    rb'"caption"\s*:': "is a COCO captions file. Use the instances file of the same images",
    rb'(?s)\A\W*\[.*"score"': "is a list of detections. Use the ground truth's file",
    rb'"from_name"|"rectanglelabels"': "is Label Studio's own JSON. Export COCO, YOLO or VOC",
    rb'"shape_attributes"': "is VIA's own JSON. Export COCO",
}


@DATASET_FORMAT_REGISTRY.register()
def coco(listing: Listing) -> list[Split]:
    """The files in a folder. A single file is read as COCO if no other format claims it."""
    paths = [] if listing.file else [Path(p) for p in listing.label_files(".json", _PATTERN)]
    if paths:  # a failed export must be an error, and not a split that is quietly absent
        paths += [Path(p) for p in listing.files(".json") if not os.path.getsize(p)]
    # COCO keeps captions and keypoints beside its instances.
    paths = [path for path in paths if path.name.startswith("instances")] or paths
    splits = {path: split_in(path.stem) or listing.split_of(str(path)) for path in paths}
    has_train = "train" in splits.values()
    return [
        coco_split(split or (path.stem if has_train else "train"), path, listing.image_root)
        for path, split in splits.items()
    ]


def split_in(stem: str) -> str | None:
    """The one split that a file's name mentions. None for train_val, as for trainval."""
    found = set(filter(None, map(split_word, re.findall("[A-Za-z]+", stem))))
    return found.pop() if len(found) == 1 else None


def coco_split(name: str, path: Path, image_root: str) -> Split:
    bases = [Path(image_root) if image_root else path.parent]
    if not image_root and path.absolute().parent.name.lower() in LABEL_FOLDERS:
        bases.append(Path(os.path.abspath(path)).parents[1])
    # instances_val2017.json has its images in val2017, or in images/val2017.
    words = [path.stem.removeprefix("instances_"), *SPLIT_WORDS.get(split_in(path.stem) or "", ())]
    inner = ["", *words, *(f"images/{w}" for w in words), *(f"{w}/images" for w in words), "images"]
    folders = [base / folder for base in bases for folder in inner]
    files = [os.path.realpath(path)]
    return Split(name, str(path), files, partial(read_coco, path), [*folders, bases[-1]], "coco")


def read_coco(path: Path) -> AnnotationFile:
    try:
        return read_json(path, AnnotationFile, "an LVIS- or COCO-format annotation file")
    except UserError as error:
        ends = ends_of(path)
        for pattern, advice in _OTHER_KINDS.items():
            if re.search(pattern, ends):
                raise UserError(f"{path} {advice}.") from error
        raise
