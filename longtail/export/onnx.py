"""One ONNX file from an RGB image of any size to its detections."""

import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from longtail.export.onnx_graph import Graph
from longtail.export.onnx_rcnn import RCNNGraph
from longtail.inference.detector import Detector
from longtail.modeling import LongTailRCNN
from longtail.structures.predictions import Predictions

FILES = ("model.onnx",)
_OUTPUTS = ["boxes", "classes", "scores"]


def write(detector: Detector, folder: Path, bgr: np.ndarray) -> None:
    import onnx

    outputs = [*_OUTPUTS, "masks"] if detector.cfg.MODEL.MASK_ON else _OUTPUTS
    axes = {"image": {0: "height", 1: "width"}} | {name: {0: "detections"} for name in outputs}
    path, image = folder / "model.onnx", torch.from_numpy(bgr[..., ::-1].copy())
    graph = RCNNGraph if isinstance(detector.model, LongTailRCNN) else Graph
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            graph(detector).eval(),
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
