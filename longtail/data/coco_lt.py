"""Building a COCO-LT training split (Wang et al., 2020) from COCO's."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from longtail.data.records import read_json
from longtail.data.selection import few_shot
from longtail.errors import UserError
from longtail.outputs import Outputs

# Of each class in the released split, in order of COCO's ids.
INSTANCE_COUNTS = (
    262465, 3530, 43867, 8725, 686, 248, 408, 9973, 10759, 12884, 11, 22, 12, 9838, 10806, 198,
    167, 1518, 9509, 7079, 374, 61, 420, 383, 8720, 11431, 12354, 6112, 5360, 14, 2902, 22, 6221,
    9076, 67, 52, 547, 4678, 793, 24342, 5047, 20650, 774, 7190, 1025, 14358, 9458, 589, 657, 4042,
    6394, 2746, 48, 100, 6594, 4684, 38491, 629, 2689, 51, 15714, 73, 710, 286, 52, 765, 21, 4699,
    52, 65, 47, 114, 50, 24715, 4004, 1473, 24, 693, 71, 15,
)  # fmt: skip


class _Keys(msgspec.Struct, gc=False):
    image_id: int
    category_id: int


class _File(msgspec.Struct):
    images: list[dict[str, Any]]
    categories: list[dict[str, Any]]
    annotations: list[msgspec.Raw]
    info: dict[str, Any] = {}
    licenses: list[Any] = []


def build_coco_lt(source: Path, output: Path, seed: int) -> tuple[int, int]:
    """Keeps as many random instances of each class as the released split has, and their images.

    Returns how many images and instances that makes.
    """
    outputs = Outputs(output.parent, "coco-lt", inputs=[source])
    earlier_counts = None if outputs.has_record(output) else _counts_of_split(output)
    if earlier_counts is None:
        outputs.check([output])
    file = read_json(source, _File, "COCO's training annotations")
    ids = sorted(category["id"] for category in file.categories)
    if len(ids) != len(INSTANCE_COUNTS):
        raise UserError(f"{source} has {len(ids)} categories, not COCO's {len(INSTANCE_COUNTS)}.")
    keys = list(map(msgspec.json.Decoder(_Keys).decode, file.annotations))
    classes = np.searchsorted(ids, [key.category_id for key in keys])
    if earlier_counts == np.bincount(classes, minlength=len(ids)).clip(0, INSTANCE_COUNTS).tolist():
        outputs.adopt([output])
    outputs.check([output])
    keep = few_shot(classes, np.array(INSTANCE_COUNTS), np.random.default_rng(seed))
    rows = np.flatnonzero(keep).tolist()
    images = {keys[row].image_id for row in rows}
    file.images = [image for image in file.images if image["id"] in images]
    file.annotations = [file.annotations[row] for row in rows]
    outputs.write_bytes(output, msgspec.json.encode(file))
    return len(file.images), len(rows)


def _counts_of_split(path: Path) -> list[int] | None:
    """Each class's instances, if the file is laid out as ours are. It may have no manifest."""
    with suppress(OSError, msgspec.DecodeError, KeyError):
        text = path.read_bytes()
        file = msgspec.json.decode(text, type=_File)
        if msgspec.json.encode(file) == text:
            keys = map(msgspec.json.Decoder(_Keys).decode, file.annotations)
            counts = Counter(key.category_id for key in keys)
            return [counts[id_] for id_ in sorted(category["id"] for category in file.categories)]
    return None
