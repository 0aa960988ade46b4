"""Masks as lists of edges, one form for polygons and run lengths alike.

An edge is a row x1, y1, x2, y2, polygon. A point is in a polygon if an odd number of the
polygon's edges pass above it, and in the mask if it is in any polygon. Vertical edges pass above
nothing, and may be left out.
"""

from collections.abc import Sequence

import numpy as np

NO_EDGES = np.zeros((0, 5), np.float32)


def polygon_edges(polygons: Sequence[Sequence[float]]) -> np.ndarray:
    """Edges of polygons given as x, y, x, y, ..."""
    parts = [NO_EDGES]
    for number, polygon in enumerate(polygons):
        points = np.array(polygon, np.float32).reshape(-1, 2)
        edges = np.empty((len(points), 5), np.float32)
        edges[:, :2], edges[:, 4] = points, number
        edges[:-1, 2:4], edges[-1, 2:4] = points[1:], points[0]
        parts.append(edges)
    return np.concatenate(parts)


def bitmap_edges(mask: np.ndarray) -> np.ndarray:
    """The horizontal pixel borders of a [height, width] mask, joined where they line up."""
    borders = np.diff(mask.astype(bool), axis=0, prepend=False, append=False)
    y, x = np.diff(borders, axis=1, prepend=False, append=False).nonzero()
    return np.stack([x[::2], y[::2], x[1::2], y[::2], 0 * y[::2]], 1).astype(np.float32)


def edge_bitmap(edges: np.ndarray, height: int, width: int) -> np.ndarray:
    """Which pixels of [height, width] have their centre in the mask."""
    centres = np.arange(width) + 0.5
    crossing, column = ((edges[:, :1] <= centres) != (edges[:, 2:3] <= centres)).nonzero()
    x1, y1, x2, y2, polygon = edges[crossing].T
    y = y1 + (centres[column] - x1) * (y2 - y1) / (x2 - x1)
    flips = np.zeros((int(polygon.max(initial=0)) + 1, height + 1, width), bool)
    row = np.ceil(y - 0.5).clip(0, height).astype(int)
    np.logical_xor.at(flips, (polygon.astype(int), row, column), True)
    return np.logical_xor.accumulate(flips[:, :-1], axis=1).max(axis=0)
