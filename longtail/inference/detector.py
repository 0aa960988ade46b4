"""A trained model, from its checkpoint alone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import detector_postprocess
from detectron2.structures import Instances
from PIL import Image, ImageOps

from longtail.acceleration.device import choose_device
from longtail.checkpoint.models import load_model
from longtail.checkpoint.weight_files import read_weights
from longtail.config import apply_overrides, from_dict, stages_of, validate
from longtail.data.images import ImageFile, fit, resize
from longtail.errors import UserError
from longtail.inference.batched import detect_batch, inference_mapper
from longtail.modeling import LongTailRCNN
from longtail.structures.batch import Sample, collate
from longtail.structures.classes import Classes

Input = str | os.PathLike[str] | Image.Image | np.ndarray


@dataclass(frozen=True)
class Detector:
    """
    >>> detector = Detector.load("output/model_final.pth")
    >>> found = detector("street.jpg")
    >>> [detector.class_names[label] for label in found.pred_classes]
    """

    model: LongTailRCNN
    cfg: CfgNode
    classes: Classes

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Sequence[Any] = ()) -> "Detector":
        """From a checkpoint or a run's folder. `overrides` are KEY, VALUE, ... of the config."""
        path = os.path.join(path, "model_final.pth") if os.path.isdir(path) else os.fspath(path)
        weights = read_weights(path)
        if not (weights.config and weights.classes):
            raise UserError(f"{path} is not a longtail checkpoint: it has no config or classes.")
        cfg = dict(stages_of(from_dict(weights.config)))[weights.stage]
        apply_overrides(cfg, ["MODEL.DEVICE", "auto", "TEST.ORACLE_CLASSES", False, *overrides])
        validate(cfg)
        return cls(
            load_model(cfg, weights, weights.classes, choose_device(cfg)), cfg, weights.classes
        )

    @property
    def class_names(self) -> list[str]:
        return self.classes.names

    @overload
    def __call__(self, images: Input, threshold: float = ...) -> Instances: ...
    @overload
    def __call__(self, images: list[Input], threshold: float = ...) -> list[Instances]: ...

    def __call__(self, images: Any, threshold: float = 0.3) -> Any:
        """What scores `threshold` or more, best first, on the CPU, in the picture's own pixels.

        A picture is a path, a PIL image, or an array of bytes [height, width, 3] in RGB order.
        `pred_boxes`, `scores`, `pred_classes` and `pred_masks` are as in detectron2.
        """
        if isinstance(images, list | tuple):
            return [self(image, threshold) for image in images]
        pixels, mapper, device = _as_bgr(images), inference_mapper(self.cfg), self.model.device
        side = self.cfg.INPUT.MIN_SIZE_TEST
        height, width = fit(np.array(pixels.shape[:2]), side, mapper.longest_side).tolist()
        sample = Sample(mapper.colours(resize(pixels, (height, width))))
        batch = collate([sample], self.model.backbone.size_divisibility).to(device)
        found = detect_batch(self.model, self.cfg, batch, min_score=threshold)
        with torch.no_grad():
            return detector_postprocess(found.instances(0, (height, width)), *pixels.shape[:2]).to(
                "cpu"
            )


def _as_bgr(image: Input) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        return ImageFile.open(os.fspath(image)).pixels()
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16 bits, which converting would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = np.asarray(image.convert("RGB"))
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape[2:] != (3,):
        kind = (
            f"{image.dtype} {list(image.shape)}" if isinstance(image, np.ndarray) else type(image)
        )
        raise UserError(
            f"A picture is a path, a PIL image or a uint8 RGB [H, W, 3] array, not {kind}."
        )
    return image[..., ::-1].copy()
