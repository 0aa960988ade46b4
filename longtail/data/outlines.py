"""Making and cutting outlines, the form that masks have in a sample (see `ops.outlines`)."""

import numpy as np

from longtail.data.records import RunLengths, Segmentation
from longtail.data.store import ranks
from longtail.ops.outlines import NO_EDGES, polygon_edges


def mask_edges(mask: Segmentation) -> np.ndarray:
    if mask is None:
        return NO_EDGES
    return polygon_edges(mask) if isinstance(mask, list) else run_length_edges(mask)


def run_length_edges(mask: RunLengths) -> np.ndarray:
    """The mask's horizontal pixel borders, joined where they line up.

    Runs go down the columns, so their ends are those borders, and no bitmap need be decoded.
    """
    height, width = mask.size
    counts = _decompress(mask.counts) if isinstance(mask.counts, str) else mask.counts
    starts, stops = np.cumsum(counts, dtype=np.int64)[: len(counts) // 2 * 2].reshape(-1, 2).T
    # A run may go on from the bottom of one column to the top of the next.
    num_columns = (stops - 1) // height - starts // height + 1
    run = np.repeat(np.arange(len(starts)), num_columns)
    x = starts[run] // height + ranks(run)
    y = (np.stack([starts[run], stops[run]]) - x * height).clip(0, height)
    # Each border is one pixel wide, and an end that two of them share cancels.
    left_ends = y * (width + 1) + x
    ends, shared = np.unique([left_ends, left_ends + 1], return_counts=True)
    y, x = np.divmod(ends[shared % 2 == 1], width + 1)
    return np.stack([x[::2], y[::2], x[1::2], y[::2], 0 * y[::2]], 1).astype(np.float32)


def _decompress(text: str) -> np.ndarray:
    """COCO's compressed run lengths.

    A character holds five bits of a signed number, and a sixth that says that more follow. From
    the fourth on, a number is the difference from the length two before it.
    """
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    is_last = codes & 32 == 0
    number = np.cumsum(is_last) - is_last
    digits = np.where(is_last, (codes ^ 16) - 16, codes & 31)
    counts = np.bincount(number, digits << 5 * ranks(number)).astype(np.int64)
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts


def with_vertical_edges(edges: np.ndarray) -> np.ndarray:
    """Puts back the vertical edges that an outline may leave out, which a rotation would need."""
    return np.concatenate([edges, _join_loose_ends(edges)])


def clip_outline(edges: np.ndarray, height: int, width: int) -> np.ndarray:
    """The outline of the part of a mask that is inside an image. It has no rows if none is."""
    corner, ends = np.array([width, height]), edges[:, :4].reshape(-1, 2, 2).astype(np.float64)
    if ((ends >= 0) & (ends <= corner)).all():
        return edges
    if ((ends <= 0).all((0, 1)) | (ends >= corner).all((0, 1))).any():
        return NO_EDGES

    # Split each edge where it crosses the line of a border, and move what is outside onto it.
    start, step = ends[:, 0], ends[:, 1] - ends[:, 0]
    divisor = np.where(step == 0, np.inf, step)
    cuts = np.hstack([-start / divisor, (corner - start) / divisor, [[0, 1]] * len(edges)])
    points = start[:, None] + np.sort(cuts.clip(0, 1))[..., None] * step[:, None]
    points = points.round(9).clip(0, corner).astype(np.float32)  # so that a cut is on its line
    polygons = np.broadcast_to(edges[:, None, 4:], (len(edges), 5, 1))
    pieces = np.dstack([points[:, :-1], points[:, 1:], polygons]).reshape(-1, 5)
    pieces = pieces[pieces[:, 0] != pieces[:, 2]]

    # Pieces that now lie on each other along the top or the bottom cancel.
    on_border = (pieces[:, 1] == pieces[:, 3]) & np.isin(pieces[:, 1], (0, height))
    transposed = [1, 0, 3, 2, 4]
    borders = _join_loose_ends(pieces[on_border][:, transposed])[:, transposed]
    return np.concatenate([pieces[~on_border], borders])


def outline_box(edges: np.ndarray) -> np.ndarray:
    points = edges[:, :4].reshape(-1, 2)
    return np.concatenate([points.min(0), points.max(0)])


def _join_loose_ends(edges: np.ndarray) -> np.ndarray:
    """Vertical edges between the points at which an odd number of a polygon's edges end."""
    ends = np.concatenate([edges[:, [0, 1, 4]], edges[:, [2, 3, 4]]])
    ends = ends[np.lexsort((ends[:, 1], ends[:, 0], ends[:, 2]))]
    joins = np.hstack([ends[::2, :2], ends[1::2]])
    return joins[joins[:, 1] != joins[:, 3]]
