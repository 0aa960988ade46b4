"""The transforms that make training samples: resizing and augmentation."""

from longtail.data.transforms.base import TRANSFORM_REGISTRY, Context, Transform
from longtail.data.transforms.copy_paste import CopyPaste
from longtail.data.transforms.crop import FixedSizeCrop, RandomCrop, cropped
from longtail.data.transforms.flip import RandomFlip, flipped
from longtail.data.transforms.pipeline import Pipeline, build_pipeline
from longtail.data.transforms.resize import Resize, ResizeShortestEdge, resized
from longtail.data.transforms.scale_jitter import ResizeScale
from longtail.data.transforms.stock import StockAugmentation

__all__ = [
    "TRANSFORM_REGISTRY",
    "Context",
    "CopyPaste",
    "FixedSizeCrop",
    "Pipeline",
    "RandomCrop",
    "RandomFlip",
    "Resize",
    "ResizeScale",
    "ResizeShortestEdge",
    "StockAugmentation",
    "Transform",
    "build_pipeline",
    "cropped",
    "flipped",
    "resized",
]
