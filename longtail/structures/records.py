"""Between detectron2's input, a dict for each image, and this project's samples."""

from typing import Any

from detectron2.structures import PolygonMasks

from longtail.ops.outlines import bitmap_edges, polygon_edges
from longtail.structures.batch import Sample


def sample_from_record(record: dict[str, Any]) -> Sample:
    image = record["image"].permute(1, 2, 0).cpu().numpy()
    if "instances" not in record:
        return Sample(image)
    objects = record["instances"].to("cpu")
    masks = objects.gt_masks if objects.has("gt_masks") else None
    if isinstance(masks, PolygonMasks):
        edges = [polygon_edges(polygons) for polygons in masks.polygons]
    else:
        edges = [] if masks is None else [bitmap_edges(mask) for mask in masks.tensor.numpy()]
    return Sample(image, objects.gt_boxes.tensor.numpy(), objects.gt_classes.numpy(), edges)
