"""Triton forms of the ops. Each takes its plain form's arguments and gives its results."""

from longtail.ops.kernels.boxes import match, nms
from longtail.ops.kernels.mask_targets import rasterize
from longtail.ops.kernels.pyramid import read_pyramid

__all__ = ["match", "nms", "rasterize", "read_pyramid"]
