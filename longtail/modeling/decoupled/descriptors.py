"""The two descriptions of a box that the classifier reads. Neither has a weight to learn.

Shapes: B images, R boxes in each, h × w tokens of D channels.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from longtail.modeling.refiner import Refined, Views
from longtail.modeling.refiner.network import BINS
from longtail.ops import cells_inside, windows

_CROP, _CELLS, _ORIENTATIONS = 48, 12, 8
SHAPE_CHANNELS = _ORIENTATIONS * _CELLS**2
_GREY_LEVELS = 58  # in one unit of normalised colour


def pool_tokens(
    tokens: Tensor, sizes: Tensor, stride: int, boxes: Tensor, refined: Refined | None = None
) -> Tensor:
    """What an object is [B, R, D]: the mean token under its mask, or else of its box's middle."""
    height, width = tokens.shape[1], tokens.shape[2]
    weights = windows.gaussians(boxes / stride, height, width, 1 / 4.5)
    if refined is not None and refined.masks is not None:
        down, across = windows.axis_tents(refined.windows / stride, height, width, BINS)
        weights = 0.01 * weights + down.transpose(2, 3) @ refined.masks.sigmoid() ** 2 @ across
    weights = (weights * cells_inside(sizes / stride, height, width)[:, None]).flatten(2)
    return weights / weights.sum(2, True).clamp(min=1e-20) @ tokens.flatten(1, 2).float()


def gradient_histograms(views: Views, boxes: Tensor) -> Tensor:
    """How an object is drawn [B, R, SHAPE_CHANNELS], after Dalal and Triggs (2005).

    A token is too coarse to tell a sign's 30 from its 50, and is nearly blind to mirroring.
    """
    grey = views.pixels[:, :3].mean(1, True) * _GREY_LEVELS
    grown = windows.grown(boxes, 1.2 * (_CROP + 2) / _CROP)
    crops = windows.crop_pixels(grey, grown, _CROP + 2, views.sizes)
    dx = crops[..., 1:-1, 2:] - crops[..., 1:-1, :-2]
    dy = crops[..., 2:, 1:-1] - crops[..., :-2, 1:-1]
    strength = (dx * dx + dy * dy).sqrt() + 1e-3
    angles = torch.arange(_ORIENTATIONS, device=dx.device).float()[:, None, None] * (
        2 * math.pi / _ORIENTATIONS
    )
    cosines = (dx / strength * angles.cos() + dy / strength * angles.sin()).clamp(min=0)
    votes = cosines.square().square() * strength

    zero = boxes.new_zeros(1)
    pooling = windows.tents(zero, zero + _CROP, _CROP, _CELLS)[0]
    cells = pooling @ votes @ pooling.T
    energy = F.avg_pool2d(cells.square().sum(1, True), 3, 1, 1, count_include_pad=False)
    histograms = (cells / (energy + 1).sqrt() + 1e-4).sqrt()
    return F.normalize(histograms.reshape(boxes.shape[0], -1, SHAPE_CHANNELS), dim=2)
