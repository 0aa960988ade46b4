"""Tensor functions of the batched model.

Shapes: B images, G slots for objects in each, N boxes in each, R regions in all, C channels.
Boxes are x1, y1, x2, y2 in pixels. Off the CPU, the ops of a training step read nothing back to
the host, and no shape depends on a tensor's values.
"""

from longtail.ops.boxes import clip_boxes, encode_boxes, generalized_iou, paired_iou, take
from longtail.ops.dispatch import chosen_kernels, no_autocast, use_kernels
from longtail.ops.gradients import scale_gradient, upsample_twice
from longtail.ops.mask_encoding import encode_masks
from longtail.ops.mask_targets import Outlines, rasterize
from longtail.ops.matching import draw_by_weight, match, sample
from longtail.ops.nms import distinct_best, nms
from longtail.ops.padding import cells_inside, in_use, masked_mean, normalize
from longtail.ops.pyramid import Pooler, Pyramid, Regions, read_pyramid

__all__ = [
    "Outlines",
    "Pooler",
    "Pyramid",
    "Regions",
    "cells_inside",
    "chosen_kernels",
    "clip_boxes",
    "distinct_best",
    "draw_by_weight",
    "encode_boxes",
    "encode_masks",
    "generalized_iou",
    "in_use",
    "masked_mean",
    "match",
    "nms",
    "no_autocast",
    "normalize",
    "paired_iou",
    "rasterize",
    "read_pyramid",
    "sample",
    "scale_gradient",
    "take",
    "upsample_twice",
    "use_kernels",
]
