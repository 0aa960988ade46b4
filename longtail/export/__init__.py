"""Exporting a checkpoint. Each export is checked against its source before it is kept."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longtail.config import flatten
from longtail.data.images import ImageFile
from longtail.errors import UserError
from longtail.export import onnx, stock
from longtail.export.check import assert_agrees, check_image, detect_with_source
from longtail.files import draft_folder
from longtail.inference.detector import Detector
from longtail.modeling import DecoupledDetector, LongTailRCNN
from longtail.modeling.rcnn.components import unbatched_keys
from longtail.modeling.rcnn.roi_heads import BatchedROIHeads
from longtail.outputs import Outputs

_FORMATS = {"detectron2": stock, "onnx": onnx}
_EXACT = ("MODEL.DEVICE", "cpu", "FAST_PATH", False)


def export(
    checkpoint: str,
    folder: Path,
    kind: str | None,
    image: str | None = None,
    overrides: Sequence[Any] = (),
) -> int:
    """Returns the number of detections on which the export and its source were compared."""
    detector = Detector.load(checkpoint, [*overrides, *_EXACT])
    _check_exportable(detector)
    module = _FORMATS[kind or ("onnx" if detector.cfg.MODEL.REFINER.ENABLED else "detectron2")]
    outputs = Outputs(folder, "export", inputs=[checkpoint])
    paths = [folder / name for name in module.FILES]
    if not any(map(outputs.has_record, paths)):
        outputs.adopt(module.earlier_export(folder))
    outputs.check(paths)

    bgr = check_image(detector.cfg, ImageFile.open(image).pixels() if image else None)
    expected = detect_with_source(detector, bgr)
    if not len(expected):
        raise UserError(
            "The model detects nothing to check the export on. "
            "Give --picture an image in which it does."
        )
    with draft_folder(paths[0]) as draft:
        module.write(detector, draft, bgr)
        assert_agrees(module.detect(draft, bgr), expected)
        outputs.check(paths)
        for path in paths:  # first, so that a kill cannot leave parts of two exports
            outputs.remove(path)
        for path in paths:
            outputs.move_in(draft / path.name, path)
    return len(expected)


def _check_exportable(detector: Detector) -> None:
    """Both formats restate how LongTailRCNN's layers are joined, so that must be unchanged."""
    model, cfg = detector.model, detector.cfg
    if type(model) is DecoupledDetector:
        return
    if not isinstance(model, LongTailRCNN) or type(model).detect is not LongTailRCNN.detect:
        is_rcnn = cfg.MODEL.META_ARCHITECTURE in ("LongTailRCNN", "GeneralizedRCNN")
        key = next(iter(unbatched_keys(cfg) if is_rcnn else ()), "MODEL.META_ARCHITECTURE")
    elif type(model.roi_heads).score is not BatchedROIHeads.score:
        key = "MODEL.ROI_HEADS.NAME"
    else:
        return
    raise UserError(
        f"A model with {key} {flatten(cfg)[key]} cannot be exported: it does not detect as "
        "LongTailRCNN does."
    )
