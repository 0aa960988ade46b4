"""Reading maps through boxes, with one matrix for each axis. Gradients need no atomic additions.

Shapes: B images, R boxes in each, maps of h × w cells and C channels, S samples along a side.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_SIDE = 4.0  # pixels
_MIN_SIGMA = 0.35  # cells


def box_sides(boxes: Tensor) -> Tensor:
    """Widths and heights, of which none is less than a few pixels."""
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=_MIN_SIDE)


def grown(boxes: Tensor, factor: float) -> Tensor:
    centres, half = (boxes[..., :2] + boxes[..., 2:]) / 2, box_sides(boxes) * (factor / 2)
    return torch.cat([centres - half, centres + half], -1)


def cell_centres(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device).float() + 0.5  # ONNX would make it float64


def bin_centres(count: int, device: torch.device) -> Tensor:
    """Of `count` equal parts of the interval from 0 to 1."""
    return cell_centres(count, device) / count


def tents(start: Tensor, end: Tensor, cells: int, samples: int) -> Tensor:
    """Matrices [..., S, cells] that sample from `start` to `end` [...], which are in cells.

    They interpolate linearly, and average where the samples lie more than a cell apart.
    """
    length = (end - start)[..., None]
    places = start[..., None] + bin_centres(samples, start.device) * length
    width = (length.abs() / samples).clamp(min=1)[..., None]
    distance = (cell_centres(cells, start.device) - places[..., None]).abs()
    return (1 - distance / width).clamp(min=0) / width


def axis_tents(boxes: Tensor, height: int, width: int, samples: int) -> tuple[Tensor, Tensor]:
    """The matrices that sample `boxes`, which are in cells, down and across."""
    down = tents(boxes[..., 1], boxes[..., 3], height, samples)
    return down, tents(boxes[..., 0], boxes[..., 2], width, samples)


def crop_map(maps: Tensor, boxes: Tensor, samples: int) -> Tensor:
    """Crops [B, R, S, S, C] of `maps` [B, h, w, C], with zeros outside them."""
    count, height, width, channels = maps.shape
    down, across = axis_tents(boxes, height, width, samples)
    rows = (down.flatten(1, 2) @ maps.flatten(2)).reshape(count, -1, samples, width, channels)
    crops = across @ rows.transpose(2, 3).flatten(3)
    return crops.reshape(count, -1, samples, samples, channels).transpose(2, 3)


def crop_own_maps(maps: Tensor, boxes: Tensor, samples: int) -> Tensor:
    """Crops [B, R, C, S, S], each of its box's own map in `maps` [B, R, C, h, w]."""
    down, across = axis_tents(boxes, maps.shape[3], maps.shape[4], samples)
    return down[:, :, None] @ maps @ across[:, :, None].transpose(3, 4)


def crop_pixels(pixels: Tensor, boxes: Tensor, samples: int, sizes: Tensor | None = None) -> Tensor:
    """Bilinear crops [B × R, C, S, S] of `pixels` [B, C, H, W], which are too many for matrices.

    Beyond `pixels` there are zeros or, given the images' `sizes` [B, 2], their edges repeated.
    """
    count, channels, height, width = pixels.shape
    at = bin_centres(samples, boxes.device)[:, None]
    places = boxes[:, :, None, :2] + at * (boxes[:, :, None, 2:] - boxes[:, :, None, :2])
    if sizes is not None:
        places = places.clamp(min=0.5).minimum(sizes.flip(1)[:, None, None] - 0.5)
    x, y = places[..., 0] * 2 / width - 1, places[..., 1] * 2 / height - 1
    grid = torch.stack(torch.broadcast_tensors(x[:, :, None], y[..., None]), -1)
    crops = F.grid_sample(pixels, grid.flatten(1, 2), align_corners=False)
    crops = crops.reshape(count, channels, -1, samples, samples).transpose(1, 2)
    return crops.reshape(-1, channels, samples, samples)


def gaussians(boxes: Tensor, height: int, width: int, sigma: float) -> Tensor:
    """Weights [B, R, h, w] that sum to 1, for `boxes` in cells. `sigma` is a share of a side."""

    def along(start: Tensor, end: Tensor, cells: int) -> Tensor:
        offsets = cell_centres(cells, boxes.device) - (start + end)[..., None] / 2
        spread = ((end - start) * sigma).clamp(min=_MIN_SIGMA)[..., None]
        return (-0.5 * (offsets / spread) ** 2).clamp(min=-30).softmax(-1)  # no denormals

    down = along(boxes[..., 1], boxes[..., 3], height)
    return down[..., None] * along(boxes[..., 0], boxes[..., 2], width)[:, :, None]
