"""A trained model, from its checkpoint alone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
from detectron2.config import CfgNode
from detectron2.modeling import detector_postprocess
from detectron2.structures import Instances
from PIL import Image, ImageOps

from longtail.acceleration.device import choose_device
from longtail.checkpoint.models import load_model
from longtail.checkpoint.weight_files import read_weights
from longtail.config import apply_overrides, validate
from longtail.data.images import ImageFile, to_eight_bits
from longtail.errors import UserError
from longtail.evaluation.thresholds import DEFAULT_THRESHOLD
from longtail.inference.streaming import Loaded, detect_stream
from longtail.modeling import DetectionModel
from longtail.structures.classes import Classes

Input = str | os.PathLike[str] | Image.Image | np.ndarray


@dataclass(frozen=True)
class Detector:
    """
    >>> detector = Detector.load("output/model_final.pth")
    >>> found = detector("street.jpg")
    >>> [detector.class_names[label] for label in found.pred_classes]
    """

    model: DetectionModel
    cfg: CfgNode
    classes: Classes
    thresholds: dict[str, float] = field(default_factory=dict)
    """Each class's minimum score, by name, as chosen on the run's validation set."""

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Sequence[Any] = ()) -> "Detector":
        """From a checkpoint or a run's folder. `overrides` are KEY, VALUE, ... of the config."""
        weights = read_weights(os.fspath(path))
        if not (weights.config and weights.classes):
            raise UserError(f"{path} is not a longtail checkpoint: it has no config or classes.")
        cfg = weights.cfg.clone()
        apply_overrides(cfg, ["MODEL.DEVICE", "auto", "TEST.ORACLE_CLASSES", False, *overrides])
        validate(cfg)
        model = load_model(cfg, weights, weights.classes, choose_device(cfg))
        return cls(model, cfg, weights.classes, weights.thresholds or {})

    @property
    def class_names(self) -> list[str]:
        return self.classes.names

    def class_thresholds(self, threshold: float | None = None) -> np.ndarray:
        """Each class's minimum score: `threshold` if it is given, or else the checkpoint's own."""
        if threshold is not None:
            return np.full(len(self.classes), threshold, float)
        return np.array([self.thresholds.get(name, DEFAULT_THRESHOLD) for name in self.class_names])

    @overload
    def __call__(self, images: Input, threshold: float | None = ...) -> Instances: ...
    @overload
    def __call__(self, images: list[Input], threshold: float | None = ...) -> list[Instances]: ...

    def __call__(self, images: Any, threshold: float | None = None) -> Any:
        """The detections that reach their threshold, best first, on the CPU, in the image's pixels.

        An image is a path, a PIL image, or a uint8 array [height, width, 3] in RGB order. A list
        is run in batches. `pred_boxes`, `scores`, `pred_classes` and `pred_masks` are as in
        detectron2.
        """
        if not isinstance(images, list | tuple):
            return self([images], threshold)[0]
        thresholds, results = self.class_thresholds(threshold), {}
        loaded = (Loaded.of(self.cfg, n, _as_bgr(image)) for n, image in enumerate(images))
        for detected in detect_stream(self.model, self.cfg, loaded, min_score=thresholds.min()):
            found = detected.above(thresholds).found
            for row, image in enumerate(detected.images):
                instances = found.instances(row, image.pixels.shape[:2])
                results[image.number] = detector_postprocess(instances, *image.size).to("cpu")
        return [results[number] for number in range(len(images))]


def _as_bgr(image: Input) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        return ImageFile.open(os.fspath(image)).pixels()
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):  # over 8 bits, which converting would clip to white
            image = Image.fromarray(to_eight_bits(np.asarray(image)))
        image = np.asarray(image.convert("RGB"))
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape[2:] != (3,):
        kind = (
            f"{image.dtype} {list(image.shape)}" if isinstance(image, np.ndarray) else type(image)
        )
        raise UserError(
            f"An image is a path, a PIL image or a uint8 RGB [H, W, 3] array, not {kind}."
        )
    return image[..., ::-1].copy()
