"""Pasting objects from one scene into another."""

import shutil

import numpy as np
import pytest
from helpers import random_polygon, read_json, write_json
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from test_stream import batches_of

from longtail.data.transforms.copy_paste import MAX_HIDDEN, cut_out, paste
from longtail.ops.outlines import bitmap_edges, edge_bitmap, polygon_edges
from longtail.structures.batch import Sample

seeds = st.integers(0, 2**32 - 1)
PASTING = {"INPUT.PASTE": 2, "INPUT.MIN_SIZE_TRAIN": 96, "INPUT.MAX_SIZE_TRAIN": 200}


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
    pasted = paste(scene, cut_out(donor, 1), rng)
    if pasted is scene:
        assert count
        return
    assert (scene.image == 1).all() and pasted.classes.tolist() == [1] * count + [2]
    changed, box = pasted.image[..., 0] == 2, pasted.boxes[-1]
    assert (changed == edge_bitmap(pasted.edges[-1], 45, 60)).all()
    assert changed.sum() == edge_bitmap(donor.edges[1], 45, 60).sum()
    np.testing.assert_allclose(pasted.edges[-1][0, :4], box[[0, 1, 2, 1]], atol=1e-4)
    for other in scene.boxes:
        overlap = (np.minimum(box[2:], other[2:]) - np.maximum(box[:2], other[:2])).clip(0)
        assert overlap.prod() <= MAX_HIDDEN * (other[2:] - other[:2]).prod()


def pasted_classes(data, count, settings=PASTING):
    """Of the objects that the first `count` samples have besides their own."""
    (pasting,), (plain,) = (
        batches_of(data, settings | {"INPUT.PASTE": n})[0].streams for n in (2, 0)
    )
    own = [len(plain.sample(n, {}).classes) for n in range(count)]
    return np.concatenate([pasting.sample(n, {}).classes[own[n] :] for n in range(count)])


@pytest.mark.parametrize("settings", [{}, {"MODEL.MASK_ON": False, "INPUT.RANDOM_FLIP": "none"}])
def test_rare_classes_are_pasted_as_often_as_frequent_ones(settings, shapes):
    counts = np.bincount(pasted_classes(shapes, 400, PASTING | settings))
    assert counts.sum() > 600 and counts.max() < 2 * counts[counts > 0].min()


def test_objects_with_no_mask_are_not_pasted(shapes, tmp_path):
    content = read_json(shapes / "train.json")
    for annotation in content["annotations"]:
        if annotation["category_id"] != 2:
            del annotation["segmentation"]
    settings = PASTING | {"DATASETS.TRAIN": write_json(tmp_path / "train.json", content)}
    assert set(pasted_classes(shapes, 60, settings)) == {1}


def test_a_broken_donor_costs_no_other_scene(shapes, tmp_path):
    shutil.copytree(shapes / "images", tmp_path / "images")
    settings = PASTING | {"DATASETS.IMAGE_ROOT": tmp_path / "images"}
    (stream,) = batches_of(shapes, settings)[0].streams
    dataset, kept = stream.source.datasets[0], stream.source.images[0]
    for image in set(range(len(dataset))) - {kept}:
        (tmp_path / "images" / f"train_{image + 1:05d}.jpg").write_bytes(b"")
    sample = stream.source.load(np.array([0]), 96, np.random.default_rng(0))
    assert len(sample.boxes) == len(dataset.store.objects(kept))
