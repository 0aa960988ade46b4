"""COCO's and LVIS's JSON."""

import re
from pathlib import Path

from longtail.data.records import AnnotationFile, read_json
from longtail.errors import UserError

# JSON files that are mistaken for COCO's instances, by a pattern that each has.
_OTHER_KINDS = {
    rb'"segments_info"': "is a COCO panoptic file, whose masks are in PNG files. Use the "
    "instances file of the same images, or convert it with panopticapi",
    rb'"caption"\s*:': "is a COCO captions file. Use the instances file of the same images",
    rb'(?s)\A\W*\[.*"score"': "is a list of detections. Use the ground truth's file",
    rb'"from_name"|"rectanglelabels"': "is Label Studio's own JSON. Export COCO, YOLO or VOC",
    rb'"shape_attributes"': "is VIA's own JSON. Export COCO",
}


def read_coco(path: Path) -> AnnotationFile:
    try:
        return read_json(path, AnnotationFile, "an LVIS- or COCO-format annotation file")
    except UserError as error:
        ends = _ends(path)
        for pattern, advice in _OTHER_KINDS.items():
            if re.search(pattern, ends):
                raise UserError(f"{path} {advice}.") from error
        raise


def _ends(path: str | Path, length: int = 2**16) -> bytes:
    """The start and the end of a file, which show its kind however large it is."""
    with open(path, "rb") as file:
        start = file.read(length)
        file.seek(max(file.seek(0, 2) - length, len(start)))
        return start + file.read()
