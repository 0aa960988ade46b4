"""A feature pyramid as one tensor, and the sparse reads that all losses make of it."""

from collections.abc import Sequence
from functools import cache, reduce
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import roi_align

from longtail.ops.boxes import box_area
from longtail.ops.dispatch import chosen_kernels
from longtail.ops.padding import in_use
from longtail.ops.sparse_pooling import Rows, SparseProduct, picking_rows, pooling_rows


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

    def locate(self, regions: "Regions") -> tuple[Tensor, Tensor]:
        """Their boxes in the pixels of their maps, and those maps' `layout` among all images.

        A region that is not valid gets a map of no size.
        """
        maps = self.layout[regions.level - self.finest]
        maps[:, 0] += regions.image * self.pixels.shape[1]
        return regions.boxes / (1 << regions.level)[:, None] - 0.5, maps * regions.valid[:, None]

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
        chosen = torch.where(valid[..., None], boxes.nan_to_num(), 0).flatten(0, 1)[rows]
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
    if kernels := chosen_kernels():
        return kernels.read_pyramid(pyramid, regions, pixels)
    form = _as_sparse_product if pyramid.pixels.is_cpu else _with_torchvision
    return form(pyramid, regions, pixels)


def _as_sparse_product(
    pyramid: Pyramid, regions: Sequence[Regions], pixels: Tensor | None
) -> list[Tensor]:
    parts = [
        pooling_rows(*pyramid.locate(part), part.size, part.sampling_ratio) for part in regions
    ]
    if pixels is not None:
        parts.append(picking_rows(pixels.flatten()))
    matrix = Rows(*map(torch.cat, zip(*parts, strict=True)))
    found = SparseProduct.apply(pyramid.pixels.flatten(0, 1), matrix).split(
        [len(part.lengths) for part in parts]
    )
    pooled = [
        rows.unflatten(0, (len(part.boxes), part.size, part.size)).permute(0, 3, 1, 2)
        for rows, part in zip(found, regions, strict=False)
    ]
    return pooled if pixels is None else [*pooled, found[-1].unflatten(0, pixels.shape)]


def _with_torchvision(
    pyramid: Pyramid, regions: Sequence[Regions], pixels: Tensor | None
) -> list[Tensor]:
    """Every region is pooled from every level, as an empty box on all but its own."""
    found = []
    for part in regions:
        rois, levels = torch.cat([part.image[:, None], part.boxes], 1), []
        for level, features in enumerate(pyramid.maps, pyramid.finest):
            here = (part.valid & (part.level == level))[:, None]
            pooled = roi_align(
                features.float(), rois * here, part.size, 2.0**-level, part.sampling_ratio, True
            )
            levels.append(pooled.to(features.dtype) * here[..., None, None])
        found.append(reduce(torch.add, levels))
    return found if pixels is None else [*found, pyramid.pixels.flatten(0, 1)[pixels]]
