"""Comparing an export's detections with its source's."""

from typing import NamedTuple

import cv2
import numpy as np
from detectron2.config import CfgNode
from detectron2.structures import Instances

from longtail.data.images import fit, resize
from longtail.errors import UserError
from longtail.inference.batched import inference_mapper
from longtail.inference.detector import Detector
from longtail.structures.batch import Sample, collate


class Output(NamedTuple):
    boxes: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    masks: np.ndarray | None = None  # probabilities within each box

    @staticmethod
    def of(found: Instances) -> "Output":
        found = found[found.pred_boxes.nonempty()]
        masks = found.pred_masks[:, 0].numpy() if found.has("pred_masks") else None
        return Output(
            found.pred_boxes.tensor.numpy(), found.pred_classes.numpy(), found.scores.numpy(), masks
        )


def check_image(cfg: CfgNode, bgr: np.ndarray | None) -> np.ndarray:
    """`bgr`, or else blots of colour, at a size that the model takes without resizing."""
    if bgr is None:
        rng = np.random.default_rng(0)
        blots = cv2.resize(
            rng.integers(0, 200, (9, 12, 3), np.uint8), (640, 480), interpolation=cv2.INTER_NEAREST
        )
        bgr = blots + rng.integers(0, 56, blots.shape, np.uint8)
    size = np.array(bgr.shape[:2])
    for _ in range(3):  # rounding can move a size that was only just fitted
        size = fit(size, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    return resize(bgr, (int(size[0]), int(size[1])))


def detect_with_source(detector: Detector, bgr: np.ndarray) -> Output:
    sample = Sample(inference_mapper(detector.cfg).colours(bgr.copy()))
    found = detector.model.detect(collate([sample], detector.model.backbone.size_divisibility))
    return Output.of(found.instances(0, (bgr.shape[0], bgr.shape[1])))


def assert_agrees(found: Output, expected: Output) -> None:
    """Rounding may reorder near ties, and so change which of two boxes survives, but rarely."""
    same = (found.classes[:, None] == expected.classes) & np.isclose(
        found.scores[:, None], expected.scores, 1e-2, 1e-6
    )
    same &= np.abs(found.boxes[:, None] - expected.boxes).max(2) < 0.1
    if found.masks is not None and expected.masks is not None:
        ours, theirs = same.nonzero()
        same[ours, theirs] = np.abs(found.masks[ours] - expected.masks[theirs]).max((1, 2)) < 0.01
    agreed, total = int(same.any(0).sum()), max(same.shape)
    if agreed < 0.95 * total:
        raise UserError(
            f"The export agrees with its source on only {agreed} of {total} detections, "
            "and was not kept."
        )
