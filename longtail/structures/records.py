"""Between detectron2's input, a dict for each image, and this project's samples and batches."""

from typing import Any

import numpy as np
import torch
from detectron2.structures import BitMasks, Boxes, Instances, PolygonMasks

from longtail.ops.outlines import bitmap_edges, edge_bitmap, polygon_edges
from longtail.structures.batch import Batch, Sample

Record = dict[str, Any]


def sample_from_record(record: Record) -> Sample:
    image = record["image"].permute(1, 2, 0).cpu().numpy()
    if "instances" not in record:
        return Sample(image)
    truth = record["instances"].to("cpu")
    masks = truth.gt_masks if truth.has("gt_masks") else None
    if isinstance(masks, PolygonMasks):
        edges = [polygon_edges(polygons) for polygons in masks.polygons]
    else:
        edges = [] if masks is None else [bitmap_edges(mask) for mask in masks.tensor.numpy()]
    return Sample(image, truth.gt_boxes.tensor.numpy(), truth.gt_classes.numpy(), edges)


def records_from_batch(batch: Batch, mask_format: str | None) -> list[Record]:
    """`mask_format` is INPUT.MASK_FORMAT, or None for no masks."""
    edges, spans = batch.outlines.edges.cpu().numpy(), batch.outlines.spans.tolist()
    records = []
    for row, (size, count) in enumerate(
        zip(batch.sizes.tolist(), batch.counts.tolist(), strict=True)
    ):
        height, width = size
        truth = Instances(
            (height, width),
            gt_boxes=Boxes(batch.boxes[row, :count]),
            gt_classes=batch.classes[row, :count],
        )
        if mask_format:
            outlines = [edges[start:stop] for start, stop in spans[row][:count]]
            truth.gt_masks = _masks(outlines, mask_format, height, width)
        image = batch.images[row, :height, :width].permute(2, 0, 1).contiguous()
        records.append({"image": image, "instances": truth, "height": height, "width": width})
    return records


def _masks(
    outlines: list[np.ndarray], mask_format: str, height: int, width: int
) -> PolygonMasks | BitMasks:
    """Bitmaps, if they are asked for or if a mask was not drawn as polygons."""
    objects = [[edges[edges[:, 4] == n] for n in np.unique(edges[:, 4])] for edges in outlines]
    is_closed = all(
        len(ring) > 2 and np.array_equal(np.roll(ring[:, 2:4], 1, 0), ring[:, :2])
        for rings in objects
        for ring in rings
    )
    if mask_format == "polygon" and is_closed:
        return PolygonMasks([[ring[:, :2].ravel() for ring in rings] for rings in objects])
    bitmaps = np.zeros((len(outlines), height, width), bool)
    for bitmap, edges in zip(bitmaps, outlines, strict=True):
        bitmap[:] = edge_bitmap(edges, height, width)
    return BitMasks(torch.from_numpy(bitmaps))
