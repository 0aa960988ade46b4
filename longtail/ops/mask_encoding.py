"""From the mask head's small grids to COCO's run-length strings, with no bitmap between."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor


def encode_masks(masks: Tensor, boxes: Tensor, sizes: Tensor) -> list[str]:
    """The `counts` strings of probabilities `masks` [R, M, M], pasted into `boxes` [R, 4].

    `sizes` [R, 2] are the heights and widths of their images. The pixels are those of
    detectron2's pasting: bilinear, with zeros round the grid, and set from 0.5 up.
    """
    if not len(masks):
        return []
    return _compress(*_run_ends(masks.float(), boxes, sizes))


def _run_ends(masks: Tensor, boxes: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The mask that each run belongs to, and the column-major pixel at which it ends.

    Down one column of the image, the pasted mask is linear between the grid's rows. So it crosses
    0.5 at most once between two of them, at a place that can be solved for.
    """
    count, side, _ = masks.shape
    x1, y1, x2, y2 = boxes.unbind(1)
    height, width = sizes.unbind(1)
    first = x1.floor().long().clamp(min=0)
    columns = (x2.ceil().long().minimum(width) - first).clamp(min=0)
    owner = torch.repeat_interleave(columns)
    x = torch.arange(len(owner), device=masks.device) + (first + columns - columns.cumsum(0))[owner]

    grid = F.pad(masks.transpose(1, 2), (1, 1, 1, 1)).flatten(0, 1)
    at = ((x + 0.5 - x1[owner]) / (x2 - x1)[owner] * side + 0.5).clamp(0, side + 1)
    left = at.floor().clamp(max=side)
    index = owner * (side + 2) + left.long()
    profile = grid.index_select(0, index).lerp_(
        grid.index_select(0, index + 1), (at - left)[:, None]
    )

    inside = profile >= 0.5
    column, knot = (inside[:, :-1] != inside[:, 1:]).nonzero().unbind(1)
    above, below, owner = profile[column, knot], profile[column, knot + 1], owner[column]
    y = y1[owner] + (knot - 0.5 + (0.5 - above) / (below - above)) * ((y2 - y1) / side)[owner]
    row = torch.where(below > above, (y - 0.5).ceil(), (y + 0.5).floor()).long()
    pixel = x[column] * height[owner] + row.clamp(min=0).minimum(height[owner])

    # Two crossings with no pixel centre between them cancel, and the last run ends with the image.
    area = height * width
    crossings, repeats = (owner << 32 | pixel)[pixel < area[owner]].unique(return_counts=True)
    last = torch.arange(count, device=masks.device) << 32 | area
    ends = torch.cat([crossings[repeats % 2 == 1], last]).sort().values
    return ends >> 32, ends & 0xFFFFFFFF


def _compress(owner: Tensor, ends: Tensor) -> list[str]:
    """COCO's text form: each length less the one two before, in signed groups of five bits."""
    runs = owner.bincount()
    rank = torch.arange(len(owner), device=owner.device) - (runs.cumsum(0) - runs)[owner]
    lengths = ends - ends.roll(1) * (rank > 0)
    values = lengths - lengths.roll(2) * (rank > 2)

    shifts = torch.arange(0, 35, 5, device=owner.device)
    groups = 1 + torch.bucketize(values ^ (values >> 63), 16 << shifts, right=True)
    stops = groups.cumsum(0)
    run = torch.repeat_interleave(groups)
    to_go = stops[run] - 1 - torch.arange(len(run), device=owner.device)
    characters = (values[run] >> 5 * (groups[run] - 1 - to_go) & 31) + 32 * (to_go > 0) + 48

    text = characters.byte().cpu().numpy().tobytes().decode()
    bounds = [0, *stops[runs.cumsum(0) - 1].tolist()]
    return [text[start:stop] for start, stop in pairwise(bounds)]
