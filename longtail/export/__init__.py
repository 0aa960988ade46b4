"""Exporting a checkpoint. Each export is checked against its source before it is kept."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from longtail.data.images import ImageFile
from longtail.errors import UserError
from longtail.export import onnx, stock
from longtail.export.check import assert_agrees, check_image, detect_with_source
from longtail.inference.detector import Detector

_FORMATS = {"detectron2": stock, "onnx": onnx}
_EXACT = ("MODEL.DEVICE", "cpu", "FAST_PATH", False)


def export(
    checkpoint: str,
    folder: Path,
    kind: str,
    picture: str | None = None,
    overrides: Sequence[Any] = (),
) -> int:
    """Returns the number of detections on which the export and its source were compared."""
    module = _FORMATS[kind]
    if taken := [str(folder / name) for name in module.FILES if (folder / name).exists()]:
        raise UserError(f"{taken[0]} exists. Remove it, or choose another --output.")
    detector = Detector.load(checkpoint, [*overrides, *_EXACT])
    bgr: np.ndarray = check_image(
        detector.cfg, ImageFile.open(picture).pixels() if picture else None
    )
    expected = detect_with_source(detector, bgr)
    if not len(expected.scores):
        raise UserError(
            "The model finds nothing to check the export on. Give --picture one that it does."
        )

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as draft:
        module.write(detector, Path(draft), bgr)
        assert_agrees(module.detect(Path(draft), bgr), expected)
        for name in module.FILES:
            os.replace(Path(draft, name), folder / name)
    return len(expected.scores)
