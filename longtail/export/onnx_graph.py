"""What every model's ONNX graph has: an RGB image of any size in, and its detections out."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longtail import ops
from longtail.data.images import SHRINK_BY_AREA
from longtail.inference.detector import Detector
from longtail.structures.detections import Detections
from longtail.torch_private import traced_shape


class Graph(nn.Module):
    """For a model whose `detect_in` can be traced. Others override `detect`."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.model: Any = detector.model
        self.input = detector.cfg.INPUT

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        original = traced_shape(image)[:2]
        size = self._fit(original)
        with ops.use_kernels(SimpleNamespace(nms=_nms)):
            boxes, *rest = self.detect(self._prepare(image, original, size), size)
        keep = ((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])).nonzero()[:, 0]
        found = (boxes * (original / size).flip(0).repeat(2), *rest)
        return tuple(part.index_select(0, keep) for part in found)

    def detect(self, pixels: Tensor, size: Tensor) -> list[Tensor]:
        """The boxes, classes, scores and any masks in the model's input `pixels`."""
        return without_padding(self.model.detect_in(pixels, size[None]))

    def _fit(self, size: Tensor) -> Tensor:
        if not self.input.MIN_SIZE_TEST:
            return size
        scaled = size.double() * (self.input.MIN_SIZE_TEST / size.min().double())
        scaled = scaled * (self.input.MAX_SIZE_TEST / scaled.max()).clamp(max=1)
        return (scaled + 0.5).clamp(min=1).long()

    def _prepare(self, image: Tensor, original: Tensor, size: Tensor) -> Tensor:
        model, multiple = self.model, self.model.size_divisibility
        pixels = image.float() if self.input.FORMAT == "RGB" else image.float().flip(2)
        rows, columns = (_resampling(original[axis], size[axis]) for axis in (0, 1))
        pixels = (rows @ pixels.permute(2, 0, 1) @ columns.T).round()
        pixels = (pixels - model.pixel_mean[:, None, None]) / model.pixel_std[:, None, None]
        spare: Any = (multiple - size % multiple) % multiple
        return F.pad(pixels, (0, spare[1], 0, spare[0]))[None]


def without_padding(found: Detections) -> list[Tensor]:
    keep, columns = found.valid[0].nonzero()[:, 0], (found.boxes, found.classes, found.scores)
    return [part[0].index_select(0, keep) for part in (*columns, found.masks) if part is not None]


def _nms(boxes: Tensor, valid: Tensor, _labels: Tensor, threshold: float) -> Tensor:
    """`ops.nms`, for one image and one label."""
    count = int(boxes.shape[1])
    ranks = torch.where(valid, torch.arange(count, 0, -1).float(), -1)
    kept = Suppress.apply(boxes, ranks, count, threshold, 0.0)[:, 1]
    return torch.zeros(count).long().scatter(0, kept, torch.ones_like(kept))[None] > 0


def _resampling(before: Tensor, after: Tensor) -> Tensor:
    """The matrix [after, before] that resizes one axis as `images.resize` does."""
    step = (before / after).float()
    new, old = torch.arange(after).float()[:, None], torch.arange(before).float()  # type: ignore[call-overload]
    centres = torch.minimum(((new + 0.5) * step - 0.5).clamp(min=0), (before - 1).float())
    bilinear = (1 - (centres - old).abs()).clamp(min=0)
    overlap = torch.minimum((new + 1) * step, old + 1) - torch.maximum(new * step, old)
    return torch.where(step > SHRINK_BY_AREA, overlap.clamp(min=0) / step, bilinear)


class Suppress(torch.autograd.Function):
    """NMS in each row of boxes [rows, N, 4] and scores [rows, N]. Gives pairs of row and index."""

    @staticmethod
    def forward(
        _: Any, boxes: Tensor, scores: Tensor, max_count: int, overlap: float, least: float
    ) -> Tensor:
        # Tracing needs a value, and keeps only `symbolic`.
        return torch.zeros(1, 2, dtype=torch.long)

    @staticmethod
    def symbolic(
        graph: Any, boxes: Any, scores: Any, max_count: int, max_iou: float, min_score: float
    ) -> Any:
        def constant(*values: float) -> Any:
            return graph.op("Constant", value_t=torch.tensor(values))

        scores = graph.op("Unsqueeze", scores, constant(1))
        kept = graph.op(
            "NonMaxSuppression",
            boxes,
            scores,
            constant(max_count),
            constant(max_iou),
            constant(min_score),
        )
        return graph.op("Gather", kept, constant(0, 2), axis_i=1)
