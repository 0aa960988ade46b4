"""Exporting a checkpoint. Each export is checked against its source before it is kept."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longtail.data.images import ImageFile
from longtail.errors import UserError
from longtail.export import onnx, stock
from longtail.export.check import assert_agrees, check_image, detect_with_source
from longtail.files import draft_folder
from longtail.inference.detector import Detector
from longtail.modeling import LongTailRCNN
from longtail.outputs import Outputs

_FORMATS = {"detectron2": stock, "onnx": onnx}
_EXACT = ("MODEL.DEVICE", "cpu", "FAST_PATH", False)


def export(
    checkpoint: str,
    folder: Path,
    kind: str,
    image: str | None = None,
    overrides: Sequence[Any] = (),
) -> int:
    """Returns the number of detections on which the export and its source were compared."""
    module, outputs = _FORMATS[kind], Outputs(folder, "export", inputs=[checkpoint])
    paths = [folder / name for name in module.FILES]
    if not any(map(outputs.has_record, paths)):
        outputs.adopt(module.earlier_export(folder))
    outputs.check(paths)

    detector = Detector.load(checkpoint, [*overrides, *_EXACT])
    if not isinstance(detector.model, LongTailRCNN):
        raise UserError(
            f"Only LongTailRCNN can be exported, and MODEL.META_ARCHITECTURE of {checkpoint} is "
            f"{detector.cfg.MODEL.META_ARCHITECTURE}."
        )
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
