"""Pasting objects from one scene into another."""

import numpy as np
import pytest
from helpers import random_polygon
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon

from longtail.data.datasets import load_dataset
from longtail.data.mapper import SceneFile
from longtail.data.transforms.copy_paste import MAX_HIDDEN, find_place, paste
from longtail.data.transforms.crop import moved
from longtail.ops.outlines import bitmap_edges, edge_bitmap, polygon_edges
from longtail.structures.batch import Sample

seeds = st.integers(0, 2**32 - 1)


@given(seeds, st.integers(1, 12), st.integers(1, 12), st.floats(0, 1))
def test_a_bitmap_survives_being_edges(seed, height, width, density):
    mask = np.random.default_rng(seed).random((height, width)) < density
    assert (edge_bitmap(bitmap_edges(mask), height, width) == mask).all()


@given(seeds, st.integers(1, 3))
def test_polygons_cover_the_pixels_whose_centres_they_hold(seed, count):
    rng = np.random.default_rng(seed)
    polygons = [random_polygon(rng, np.array([-5, -5, 25, 20]), 3) for _ in range(count)]
    centres = np.indices((15, 20))[::-1].reshape(2, -1).T + 0.5
    inside = [Polygon(one.reshape(-1, 2)).contains_points(centres) for one in polygons]
    assert (edge_bitmap(polygon_edges(polygons), 15, 20).ravel() == np.any(inside, 0)).all()


def scene_of(rng, grey, count):
    """Of one grey, with triangles whose classes are that grey too."""
    corners = rng.uniform(0, [40, 25], (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(8, 20, (count, 2))])
    edges = [polygon_edges([box[[0, 1, 2, 1, 0, 3]]]) for box in boxes]
    return Sample(np.full((45, 60, 3), grey, np.uint8), boxes, np.full(count, grey), edges)


@given(seeds, st.integers(0, 3))
def test_a_pasted_object_has_its_pixels_its_mask_and_room(seed, count):
    rng = np.random.default_rng(seed)
    scene, donor = scene_of(rng, 1, count), scene_of(rng, 2, 2)
    (left, top), (right, bottom) = (
        donor.boxes[1, :2].astype(int),
        np.ceil(donor.boxes[1, 2:]).astype(int),
    )
    piece = moved(donor.only(np.array([False, True])), -left, -top)
    piece = piece._replace(image=donor.image[top:bottom, left:right])
    if not (place := find_place(scene, right - left, bottom - top, rng)):
        assert count
        return
    pasted = paste(scene, piece, *place)
    assert pasted.classes.tolist() == [1] * count + [2]
    changed, box = pasted.image[..., 0] == 2, pasted.boxes[-1]
    assert (changed == edge_bitmap(pasted.edges[-1], 45, 60)).all()
    assert changed.sum() == edge_bitmap(donor.edges[1], 45, 60).sum()
    np.testing.assert_allclose(pasted.edges[-1][0, :4], box[[0, 1, 2, 1]], atol=1e-4)
    for other in scene.boxes:
        overlap = (np.minimum(box[2:], other[2:]) - np.maximum(box[:2], other[:2])).clip(0)
        assert overlap.prod() <= MAX_HIDDEN * (other[2:] - other[:2]).prod()


@pytest.mark.parametrize("size", [(40, 53), (96, 128), (97, 129), (131, 175), (192, 256)])
def test_a_donors_region_is_that_of_its_whole_image(size, shapes):
    dataset = load_dataset(str(shapes / "val.json"), str(shapes / "images"))
    scene, rng = (
        SceneFile(dataset, dataset.store.category, 0, size, rgb=True),
        np.random.default_rng(0),
    )
    whole = scene.sample(with_masks=False).image
    for _ in range(40):
        (top, bottom), (left, right) = (np.sort(rng.choice(n + 1, 2, replace=False)) for n in size)
        assert np.array_equal(scene.region(left, top, right, bottom), whole[top:bottom, left:right])
