"""One ONNX graph from an RGB image of any size to its detections.

The layers are the model's own. What joins them is restated for one image, in operators that
ONNX has, because the batched model's Python loops and integer shapes would be traced as constants.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from longtail import ops
from longtail.data.images import SHRINK_BY_AREA
from longtail.inference.detector import Detector
from longtail.modeling import BoxPredictor, LongTailRCNN
from longtail.structures.predictions import Predictions
from longtail.torch_private import traced_shape

FILES = ("model.onnx",)
_OUTPUTS = ["boxes", "classes", "scores"]


def write(detector: Detector, folder: Path, bgr: np.ndarray) -> None:
    import onnx

    outputs = [*_OUTPUTS, "masks"] if detector.cfg.MODEL.MASK_ON else _OUTPUTS
    axes = {"image": {0: "height", 1: "width"}} | {name: {0: "detections"} for name in outputs}
    path, image = folder / "model.onnx", torch.from_numpy(bgr[..., ::-1].copy())
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            _Graph(detector).eval(),
            (image,),
            path,
            input_names=["image"],
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load(path)
    metadata = {"classes": detector.class_names, "thresholds": detector.class_thresholds().tolist()}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.save(model, path)


def detect(folder: Path, bgr: np.ndarray) -> Predictions:
    import onnxruntime

    session = onnxruntime.InferenceSession(
        folder / "model.onnx", providers=["CPUExecutionProvider"]
    )
    boxes, classes, scores, *masks = session.run(None, {"image": bgr[..., ::-1].copy()})
    return Predictions.from_corners(np.zeros_like(classes), classes, boxes, scores, *masks)


def earlier_export(folder: Path) -> Iterator[Path]:
    """Recognises an export that has no manifest, by its content."""
    import onnx
    from google.protobuf.message import DecodeError

    with suppress(OSError, DecodeError):
        model = onnx.load(folder / "model.onnx", load_external_data=False)
        outputs = [output.name for output in model.graph.output[:3]]
        keys = [prop.key for prop in model.metadata_props[:1]]
        if (model.producer_name, keys, outputs) == ("pytorch", ["classes"], _OUTPUTS):
            yield folder / "model.onnx"


class _Graph(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        assert isinstance(detector.model, LongTailRCNN)
        self.model, self.input = detector.model, detector.cfg.INPUT

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        model, heads = self.model, self.model.roi_heads
        original = traced_shape(image)[:2]
        size = self._fit(original)
        outputs = model.backbone(self._prepare(image, original, size))
        maps = [outputs[name] for name in model.levels]
        boxes, classes, scores = self._detect(maps, self._propose(maps, size), size)
        found = [boxes * (original / size).flip(0).repeat(2), classes, scores]
        if heads.mask_head:  # with a spare row, since reshaping cannot tell 0 from "unchanged"
            pooled = self._pool(maps, F.pad(boxes, (0, 0, 0, 1)), heads.mask_pooler)
            found.append(heads.mask_head(pooled, F.pad(classes, (0, 1))).sigmoid()[:-1])
        keep = ((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])).nonzero()[:, 0]
        return tuple(part.index_select(0, keep) for part in found)

    def _prepare(self, image: Tensor, original: Tensor, size: Tensor) -> Tensor:
        model, multiple = self.model, self.model.backbone.size_divisibility
        pixels = image.float() if self.input.FORMAT == "RGB" else image.float().flip(2)
        rows, columns = (_resampling(original[axis], size[axis]) for axis in (0, 1))
        pixels = (rows @ pixels.permute(2, 0, 1) @ columns.T).round()
        pixels = (pixels - model.pixel_mean[:, None, None]) / model.pixel_std[:, None, None]
        spare: Any = (multiple - size % multiple) % multiple
        return F.pad(pixels, (0, spare[1], 0, spare[0]))[None]

    def _detect(self, maps: list[Tensor], boxes: Tensor, size: Tensor) -> tuple[Tensor, ...]:
        heads, by_stage = self.model.roi_heads, []
        for head, predictor in heads.box_stages:
            x = head(self._pool(maps, boxes, heads.box_pooler)).flatten(1)
            by_stage.append(predictor.scores(x))
            by_class = _every_classes_boxes(predictor, x, boxes, size)
            boxes = by_class[by_stage[-1].argmax(1), torch.arange(x.shape[0])]
        scores, (min_score, max_iou, cap) = torch.stack(by_stage).mean(0).T, predictor.selection
        classes, rois = _Suppress.apply(by_class, scores, cap, max_iou, min_score).unbind(1)
        scores, order = _best(scores[classes, rois], cap)
        return by_class[classes[order], rois[order]], classes[order], scores

    def _fit(self, size: Tensor) -> Tensor:
        if not self.input.MIN_SIZE_TEST:
            return size
        scaled = size.double() * (self.input.MIN_SIZE_TEST / size.min().double())
        return (scaled * (self.input.MAX_SIZE_TEST / scaled.max()).clamp(max=1) + 0.5).long()

    def _propose(self, maps: list[Tensor], size: Tensor) -> Tensor:
        rpn, boxes, scores = self.model.proposal_generator, [], []
        for level, anchors in zip(maps, rpn.anchors_by_level(maps), strict=True):
            logits, deltas = (part[0] for part in rpn.dense([level]))
            logits, best = _best(logits, rpn.pre_nms_topk[False])
            moved = _clip(rpn.transform.apply_deltas(deltas[best], anchors[best]), size)
            sides = moved[:, 2:] - moved[:, :2]
            logits = torch.where(sides.min(1).values > rpn.min_size, logits, -torch.inf)
            limits = (rpn.post_nms_topk[False], rpn.nms_threshold, -1e30)
            keep = _Suppress.apply(moved[None], logits[None], *limits)[:, 1]
            boxes.append(moved[keep])
            scores.append(logits[keep])
        return torch.cat(boxes)[_best(torch.cat(scores), rpn.post_nms_topk[False])[1]]

    def _pool(self, maps: list[Tensor], boxes: Tensor, pooler: ops.Pooler) -> Tensor:
        levels, rois, parts, rows = pooler.levels(boxes), F.pad(boxes, (1, 0)), [], []
        for level in range(pooler.finest, pooler.coarsest + 1):
            rows.append((levels == level).nonzero()[:, 0])
            features, scale = maps[level - self.model.finest], 2.0**-level
            parts.append(
                torchvision.ops.roi_align(
                    features, rois[rows[-1]], pooler.size, scale, pooler.sampling_ratio, True
                )
            )
        return torch.cat(parts)[torch.cat(rows).argsort()]


def _resampling(before: Tensor, after: Tensor) -> Tensor:
    """The matrix [after, before] that resizes one axis as `images.resize` does."""
    step = (before / after).float()
    new, old = torch.arange(after).float()[:, None], torch.arange(before).float()  # type: ignore[call-overload]
    centres = torch.minimum(((new + 0.5) * step - 0.5).clamp(min=0), (before - 1).float())
    bilinear = (1 - (centres - old).abs()).clamp(min=0)
    overlap = torch.minimum((new + 1) * step, old + 1) - torch.maximum(new * step, old)
    return torch.where(step > SHRINK_BY_AREA, overlap.clamp(min=0) / step, bilinear)


def _clip(boxes: Tensor, size: Tensor) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), size.flip(0).repeat(2).float())


def _best(scores: Tensor, max_count: int) -> tuple[Tensor, Tensor]:
    return scores.topk(traced_shape(scores)[0].clamp(max=max_count))  # type: ignore[arg-type]


def _every_classes_boxes(predictor: BoxPredictor, x: Tensor, boxes: Tensor, size: Tensor) -> Tensor:
    """[classes, RoIs, 4], by the folded regressors."""
    deltas = F.linear(x, **predictor.bbox_pred.fold(predictor.bbox_pred.state_dict()))
    moved = predictor.transform.apply_deltas(deltas, boxes).reshape(-1, predictor.num_classes, 4)
    return _clip(moved, size).transpose(0, 1)


class _Suppress(torch.autograd.Function):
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
