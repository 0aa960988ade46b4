"""Datasets that are registered with detectron2."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from pycocotools import mask as coco_mask

from longtail.data.building import build_store
from longtail.data.cache import load_store
from longtail.data.records import Annotation, AnnotationFile, Image, as_raw
from longtail.data.store import Store
from longtail.errors import UserError, suggestion
from longtail.structures.classes import Category


def load_registered(name: str) -> tuple[Store, Path]:
    """The dataset's annotations and the folder that its file names start from."""
    if name not in DatasetCatalog:
        hint = suggestion(name, DatasetCatalog.list())
        raise UserError(f"{name} is neither a file, a folder nor a registered dataset.{hint}")
    metadata = MetadataCatalog.get(name)
    loader = getattr(DatasetCatalog.data[name], "__module__", "")
    if loader in ("detectron2.data.datasets.coco", "detectron2.data.datasets.lvis"):
        return load_store(Path(metadata.json_file)), Path(metadata.image_root)

    records = DatasetCatalog.get(name)
    try:
        return build_store(_as_file(records, metadata), name), Path()
    except (KeyError, TypeError, msgspec.ValidationError) as error:
        raise UserError(f"{name} is not in detectron2's dataset format: {error!r}.") from error


def _as_file(records: list[dict[str, Any]], metadata: Any) -> AnnotationFile:
    labels = [a["category_id"] for record in records for a in record.get("annotations", ())]
    names = metadata.get("thing_classes") or [str(n) for n in range(max(labels, default=0) + 1)]
    own_ids = {v: k for k, v in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()}

    def own_id(label: int) -> int:
        return own_ids.get(int(label), int(label))

    images, annotations = [], []
    for number, record in enumerate(records):
        fields = {"id": record.get("image_id", number), "file_name": str(record["file_name"])}
        fields |= {key: record.get(key) for key in ("height", "width")}
        for key in ("neg_category_ids", "not_exhaustive_category_ids"):
            fields[key] = [own_id(label) for label in record.get(key, ())]
        images.append(msgspec.convert(_plain(fields), Image, strict=False))
        for a in record.get("annotations", ()):
            box = BoxMode.convert(_plain(a["bbox"]), BoxMode(a["bbox_mode"]), BoxMode.XYWH_ABS)
            mask = a.get("segmentation")
            if isinstance(mask, np.ndarray):
                mask = coco_mask.encode(np.asfortranarray(mask, np.uint8))
            annotations.append(
                Annotation(
                    images[-1].id,
                    own_id(a["category_id"]),
                    tuple(box),
                    a.get("area"),
                    bool(a.get("iscrowd")),
                    as_raw(_plain(mask)),
                )
            )
    categories = [Category(own_id(label), name) for label, name in enumerate(names)]
    return AnnotationFile(images, categories, annotations)


def _plain(value: Any) -> Any:
    """`value` with NumPy's types and bytes as the types that JSON has."""
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    if isinstance(value, bytes):
        return value.decode()
    return value.tolist() if hasattr(value, "tolist") else value
