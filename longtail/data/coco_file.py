"""Writing COCO-format annotation files."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from longtail.data.images import Size
from longtail.data.records import Id
from longtail.outputs import Outputs

_START, _END = b'{"info":{"description":', b"\n]}\n"


class CocoFile:
    """Builds a file image by image. Its objects wait on the disk, as there may be millions."""

    def __init__(self, ids: Sequence[Id], names: Sequence[str], info: dict[str, Any]) -> None:
        self.ids, self.info = ids, info
        self.categories = [{"id": id_, "name": name} for id_, name in zip(ids, names, strict=True)]
        self.images: list[dict[str, Any]] = []
        self.num_objects = 0
        self._objects = tempfile.TemporaryFile()  # noqa: SIM115

    def add(
        self,
        name: str,
        size: Size,
        boxes: np.ndarray,
        labels: Sequence[int],
        **columns: Sequence[Any],
    ) -> None:
        """An image, its `boxes` as x1, y1, x2, y2, and any further fields, one value an object."""
        image_id = len(self.images) + 1
        name = name.encode(errors="backslashreplace").decode()
        self.images.append({"id": image_id, "file_name": name, "height": size[0], "width": size[1]})
        boxes = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(float).round(2)
        for row, (box, label) in enumerate(zip(boxes.tolist(), labels, strict=True)):
            self.num_objects += 1
            record = {
                "id": self.num_objects,
                "image_id": image_id,
                "category_id": self.ids[label],
            }
            record |= {"bbox": box, "area": round(box[2] * box[3], 2), "iscrowd": 0}
            record |= {key: values[row] for key, values in columns.items()}
            self._objects.write(b",\n" + msgspec.json.encode(record))

    def write(self, outputs: Outputs, path: Path) -> None:
        head = {"info": self.info, "categories": self.categories, "images": self.images}
        with outputs.write(path) as file, self._objects as objects:
            file.write(msgspec.json.encode(head)[:-1] + b',"annotations":[')
            objects.seek(1)  # past the first comma
            shutil.copyfileobj(objects, file)
            file.write(_END)


def read_header(path: Path) -> dict[str, Any] | None:
    """The info, categories and images of a file that `CocoFile` wrote, or else None.

    A file that another program has saved again is laid out differently, and gives None.
    """
    if not path.is_file():
        return None
    with path.open("rb") as file:
        if file.read(len(_START)) != _START:
            return None
        first_line = _START + file.readline()
        file.seek(-len(_END), os.SEEK_END)
        if file.read() != _END:
            return None
    try:
        return msgspec.json.decode(first_line + b"]}", type=dict[str, Any])
    except msgspec.DecodeError:
        return None
