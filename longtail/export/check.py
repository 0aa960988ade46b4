"""Comparing an export's detections with its source's."""

import cv2
import numpy as np
from detectron2.config import CfgNode
from detectron2.structures import Instances

from longtail.data.images import resize
from longtail.errors import UserError
from longtail.inference.detector import Detector
from longtail.inference.streaming import Loaded, detect_stream, input_size
from longtail.structures.predictions import Predictions


def from_instances(found: Instances) -> Predictions:
    """Of one image, with each mask as a grid of probabilities within its box."""
    found = found[found.pred_boxes.nonempty()]
    return Predictions.from_corners(
        np.zeros(len(found), int),
        found.pred_classes.numpy(),
        found.pred_boxes.tensor.numpy(),
        found.scores.numpy(),
        found.pred_masks[:, 0].numpy() if found.has("pred_masks") else None,
    )


def check_image(cfg: CfgNode, bgr: np.ndarray | None) -> np.ndarray:
    """`bgr`, or else blots of colour, at a size that the model takes without resizing."""
    if bgr is None:
        rng = np.random.default_rng(0)
        blots = cv2.resize(
            rng.integers(0, 200, (9, 12, 3), np.uint8), (640, 480), interpolation=cv2.INTER_NEAREST
        )
        bgr = blots + rng.integers(0, 56, blots.shape, np.uint8)
    size = bgr.shape[0], bgr.shape[1]
    for _ in range(3):  # rounding can move a size that was only just fitted
        size = input_size(cfg, size)
    return resize(bgr, size)


def detect_with_source(detector: Detector, bgr: np.ndarray) -> Predictions:
    image = Loaded.of(detector.cfg, 0, bgr)
    (detected,) = detect_stream(detector.model, detector.cfg, [image])
    return from_instances(detected.found.instances(0, image.size))


def assert_agrees(found: Predictions, expected: Predictions) -> None:
    """Rounding may reorder near ties, and so change which of two boxes survives, but rarely."""
    same = found.category[:, None] == expected.category
    same &= np.isclose(found.scores[:, None], expected.scores, 1e-2, 1e-6)
    same &= np.abs(found.corners[:, None] - expected.corners).max(2) < 0.1
    if found.masks is not None and expected.masks is not None:
        ours, theirs = same.nonzero()
        errors = np.abs(np.asarray(found.masks)[ours] - np.asarray(expected.masks)[theirs])
        same[ours, theirs] = errors.max((1, 2)) < 0.01
    agreed, total = int(same.any(0).sum()), max(same.shape)
    if agreed < 0.95 * total:
        raise UserError(
            f"The export agrees with its source on only {agreed} of {total} detections, "
            "and was not kept."
        )
