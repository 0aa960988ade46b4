"""Making and cutting outlines."""

import numpy as np
from helpers import random_polygon
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from longtail.data.outlines import clip_outline, outline_box, run_length_edges, with_vertical_edges
from longtail.data.records import RunLengths
from longtail.ops.outlines import bitmap_edges, edge_bitmap, polygon_edges

seeds = st.integers(0, 2**32 - 1)
densities = st.sampled_from([0, 0.002, 0.1, 0.5, 0.998, 1])


@given(seeds, st.integers(1, 90), st.integers(1, 90), densities)
def test_compressed_run_lengths_give_the_edges_of_their_bitmap(seed, height, width, density):
    mask = np.random.default_rng(seed).random((height, width)) < density
    text = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    assert np.array_equal(run_length_edges(RunLengths((height, width), text)), bitmap_edges(mask))


@given(st.lists(st.integers(0, 20), max_size=9))
def test_plain_run_lengths_may_be_empty_or_span_columns(cuts):
    counts = np.diff([0, *sorted(cuts), 20])
    mask = np.repeat(np.arange(len(counts)) % 2, counts).reshape(5, 4).T
    assert np.array_equal(run_length_edges(RunLengths((4, 5), counts.tolist())), bitmap_edges(mask))


@given(seeds)
def test_an_outline_with_its_vertical_edges_can_be_transposed(seed):
    mask = np.random.default_rng(seed).random((7, 9)) < 0.5
    edges = with_vertical_edges(bitmap_edges(mask))
    assert np.array_equal(edge_bitmap(edges[:, [1, 0, 3, 2, 4]], 9, 7), mask.T)


@given(seeds, st.integers(1, 3))
def test_a_clipped_outline_covers_only_what_was_inside(seed, count):
    rng = np.random.default_rng(seed)
    edges = polygon_edges([random_polygon(rng, np.array([-20, -20, 40, 40])) for _ in range(count)])
    rest = clip_outline(edges, 15, 20)
    shifted = rest + np.array([20, 20, 20, 20, 0])
    assert np.array_equal(edge_bitmap(shifted, 55, 60), np.pad(edge_bitmap(edges, 15, 20), 20))


@given(seeds, densities)
def test_a_clipped_outline_has_a_tight_box(seed, density):
    mask = np.random.default_rng(seed).random((12, 12)) < density
    rest = clip_outline(bitmap_edges(mask) - np.float32([4, 3, 4, 3, 0]), 5, 4)
    y, x = mask[3:8, 4:8].nonzero()
    assert bool(len(rest)) == bool(len(x))
    if len(x):
        assert outline_box(rest).tolist() == [x.min(), y.min(), x.max() + 1, y.max() + 1]
