"""A feature pyramid as one tensor, and the sparse reads that all losses make of it."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import roi_align

from longtail.ops.boxes import box_area
from longtail.ops.dispatch import kernels_for
from longtail.ops.padding import in_use


class Pyramid(NamedTuple):
    pixels: Tensor  # [B, P, C], finest level first, each level row by row
    grids: tuple[tuple[int, int], ...]  # each level's height and width
    finest: int  # log2 of the first level's stride; each next level doubles it

    @staticmethod
    def flatten(maps: Sequence[Tensor]) -> Tensor:
        """Maps [B, C, H, W] as `pixels`."""
        return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], 1)

    @property
    def areas(self) -> list[int]:
        return [height * width for height, width in self.grids]

    @property
    def maps(self) -> list[Tensor]:
        """The levels as [B, C, H, W] views."""
        levels = zip(self.pixels.split(self.areas, 1), self.grids, strict=True)
        return [level.unflatten(1, grid).permute(0, 3, 1, 2) for level, grid in levels]

    @property
    def layout(self) -> Tensor:
        """[levels, 3]: each level's first pixel, height and width."""
        return _layout(self.grids, self.pixels.device)

    def neighbours(self, pixel: Tensor) -> tuple[Tensor, Tensor]:
        """The 3×3 patch round each `pixel` [B, S] of its image, as two [B, S, 9] tensors.

        The first counts through the pixels of all images. The second says which are on the map.
        """
        level = (pixel[..., None] >= self.layout[:, 0]).sum(-1) - 1
        start, height, width = self.layout[level, :, None].unbind(-2)
        offset, k = pixel[..., None] - start, torch.arange(9, device=pixel.device)
        y, x = offset // width + k // 3 - 1, offset % width + k % 3 - 1
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        image = torch.arange(len(pixel), device=pixel.device)[:, None, None]
        return (image * self.pixels.shape[1] + start + y * width + x) * inside, inside


@cache  # a step must not copy from the host
def _layout(grids: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    starts = accumulate((height * width for height, width in grids), initial=0)
    rows = [(start, *grid) for start, grid in zip(starts, grids, strict=False)]
    return torch.tensor(rows, device=device)


class Regions(NamedTuple):
    """Boxes to pool with half-pixel-aligned ROIAlign."""

    boxes: Tensor  # [R, 4], in image pixels
    slot: Tensor  # [R], each one's flat index in `shape`
    level: Tensor  # [R], log2 of the stride to pool from
    valid: Tensor  # [R]; the others pool to zeros
    shape: tuple[int, int]  # B and N
    size: int
    sampling_ratio: int

    @property
    def image(self) -> Tensor:
        return self.slot // self.shape[1]

    def pick(self, values: Tensor) -> Tensor:
        """[R, ...] from [B, N, ...]."""
        return values.flatten(0, 1)[self.slot]

    def spread(self, values: Tensor) -> Tensor:
        """[B, N, ...] from [R, ...], with zeros in the slots that were left out."""
        slots = self.shape[0] * self.shape[1]
        if len(values) < slots:
            values = values.new_zeros(slots, *values.shape[1:]).index_copy(0, self.slot, values)
        return values.unflatten(0, self.shape)

    def only(self, rows: slice) -> "Regions":
        return Regions._make([*(column[rows] for column in self[:4]), *self[4:]])


class Pooler(NamedTuple):
    """Assigns boxes to pyramid levels by the FPN paper's rule."""

    size: int
    sampling_ratio: int
    finest: int
    coarsest: int

    def levels(self, boxes: Tensor) -> Tensor:
        level = (4 + torch.log2(box_area(boxes).sqrt() / 224 + 1e-8)).floor()
        return level.nan_to_num().clamp(self.finest, self.coarsest).long()

    def regions(self, boxes: Tensor, valid: Tensor) -> Regions:
        """Regions that cover the `valid` [B, N] ones of `boxes`."""
        rows = in_use(valid)
        chosen = torch.where(valid[..., None], boxes, 0).flatten(0, 1)[rows]
        used, shape = valid.flatten()[rows], (valid.shape[0], valid.shape[1])
        return Regions(
            chosen, rows, self.levels(chosen), used, shape, self.size, self.sampling_ratio
        )


def read_pyramid(
    pyramid: Pyramid, regions: Sequence[Regions], pixels: Tensor | None = None
) -> list[Tensor]:
    """Features [R, C, size, size] for each of `regions`, then [..., C] for `pixels` if given.

    The reads are one op so that their gradients can share one buffer.
    """
    if kernels := kernels_for(pyramid.pixels.device):
        return kernels.read_pyramid(pyramid, regions, pixels)
    found = [_pool(pyramid.maps, pyramid.finest, part).to(pyramid.pixels.dtype) for part in regions]
    if pixels is not None:
        rows = pyramid.pixels.flatten(0, 1).index_select(0, pixels.flatten())
        found.append(rows.unflatten(0, pixels.shape))
    return found


def _pool(maps: Sequence[Tensor], finest: int, regions: Regions) -> Tensor:
    rois = torch.cat([regions.image[:, None], regions.boxes], 1)
    pooled = rois.new_zeros(len(rois), maps[0].shape[1], regions.size, regions.size)
    for level, features in enumerate(maps, finest):
        here = regions.valid & (regions.level == level)
        rows = in_use(here)
        chosen = rois[rows] * here[rows, None]
        part = roi_align(
            features.float(), chosen, regions.size, 2.0**-level, regions.sampling_ratio, True
        )
        pooled.index_add_(0, rows, part * here[rows, None, None, None])
    return pooled
