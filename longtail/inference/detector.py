"""A trained model, from its checkpoint alone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, overload

import numpy as np
from detectron2.config import CfgNode
from detectron2.modeling import detector_postprocess
from detectron2.structures import Instances
from PIL import Image, ImageOps

from longtail.acceleration.device import choose_device
from longtail.checkpoint.models import load_model
from longtail.checkpoint.saving import make_checkpoint, save_checkpoint
from longtail.checkpoint.weight_files import FINAL, Weights, read_weights
from longtail.config import apply_overrides, as_dict, from_dict, validate
from longtail.console import logging_to_terminal
from longtail.data.images import ImageFile, to_eight_bits
from longtail.errors import UserError
from longtail.evaluation.thresholds import DEFAULT_THRESHOLD
from longtail.inference.adding import Lesson, fine_tuning_advice, thresholds_for
from longtail.inference.streaming import Loaded, detect_stream
from longtail.modeling import DecoupledDetector, DetectionModel
from longtail.outputs import Outputs
from longtail.structures.classes import Classes

FilePath = str | os.PathLike[str]
Input = FilePath | Image.Image | np.ndarray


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
    origin: Weights = field(default_factory=lambda: Weights("the model", {}))
    """The checkpoint that it was loaded from, without its tensors."""

    @classmethod
    def load(cls, path: FilePath, overrides: Sequence[Any] = ()) -> "Detector":
        """From a checkpoint or a run's folder. `overrides` are KEY, VALUE, ... of the config."""
        weights = read_weights(os.fspath(path))
        if not (weights.config and weights.classes):
            raise UserError(f"{path} is not a longtail checkpoint: it has no config or classes.")
        cfg = weights.cfg.clone()
        apply_overrides(cfg, ["MODEL.DEVICE", "auto", "TEST.ORACLE_CLASSES", False, *overrides])
        validate(cfg)
        model = load_model(cfg, weights, weights.classes, choose_device(cfg))
        return cls(
            model, cfg, weights.classes, weights.thresholds or {}, replace(weights, state={})
        )

    def add_classes(
        self,
        object_centric: FilePath | Sequence[FilePath] = (),
        annotations: FilePath = "",
        image_root: FilePath = "",
    ) -> "Detector":
        """A detector that also knows the classes of some examples. This one is left as it is.

        Args:
            object_centric: folders with one folder of photos for each class.
            annotations: a dataset, in whose images known classes may be unlabelled.
            image_root: where that dataset's images are, if it does not say.
        """
        if not isinstance(self.model, DecoupledDetector):
            raise UserError(fine_tuning_advice(self.origin.source))
        self.model.require_classifier()
        roots = (
            [object_centric] if isinstance(object_centric, str | os.PathLike) else object_centric
        )
        files = [os.fspath(root) for root in roots], os.fspath(annotations), os.fspath(image_root)
        with logging_to_terminal():
            lesson = Lesson.find(self.classes, *files)
            model = lesson.teach(self.model, self.cfg, self.classes)
        counts = (each.classifier.shape_counts.tolist() for each in (self.model, model))
        thresholds = thresholds_for(lesson.classes, self.thresholds, *counts)
        return replace(self, model=model, classes=lesson.classes, thresholds=thresholds)

    def save(self, folder: FilePath) -> Path:
        """Writes the folder's model_final.pth. It replaces only a file that was saved this way."""
        origin, path = self.origin, Path(folder).expanduser() / FINAL
        cfg = from_dict(origin.config or as_dict(self.cfg))
        cfg.MODEL.MASK_ON, cfg.MODEL.ROI_HEADS.NUM_CLASSES = self.cfg.MODEL.MASK_ON, 0
        checkpoint = make_checkpoint(
            self.model.network, cfg, self.classes, origin.stage or "train", origin.step
        )
        outputs = Outputs(path.parent, "add-classes", inputs=[origin.source])
        outputs.check([path])
        save_checkpoint(checkpoint | {"thresholds": self.thresholds or None}, outputs, path)
        return path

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
