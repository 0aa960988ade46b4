"""Each transform moves pixels, boxes and masks together, as detectron2's own would."""

import numpy as np
import pytest
from detectron2.data import transforms as T

from longtail.data.transforms import (
    Context,
    FixedSizeCrop,
    RandomCrop,
    RandomFlip,
    ResizeScale,
    ResizeShortestEdge,
    StockAugmentation,
    cropped,
)
from longtail.ops.outlines import bitmap_edges, edge_bitmap, polygon_edges
from longtail.structures.batch import Sample


def painted():
    """Object 0 is a polygon, painted into channel 0. Object 1 is a bitmap, in channel 1."""
    triangle = polygon_edges([[10, 10, 110, 20, 30, 80]])
    frame = np.zeros((90, 120), bool)
    frame[30:85, 50:115], frame[45:70, 70:100] = True, False
    channels = [edge_bitmap(triangle, 90, 120), frame, np.zeros_like(frame)]
    boxes = np.array([[10.0, 10, 110, 80], [50, 30, 115, 85]])
    image = np.dstack(channels).astype(np.uint8) * 255
    return Sample(image, boxes, np.arange(2), [triangle, bitmap_edges(frame)])


def apply(transform, sample, seed):
    np.random.seed(seed)
    rng = np.random.default_rng(seed)
    (drawn,) = transform.draw(1, rng)
    return transform(sample, Context(rng, drawn, np.asarray)), drawn


OURS = [
    RandomCrop("relative", (0.5, 0.7)),
    RandomCrop("absolute_range", (30, 100)),
    FixedSizeCrop((60, 150)),
    ResizeScale((0.5, 2), 128),
    ResizeShortestEdge((70, 150), 180),
    RandomFlip("vertical"),
    StockAugmentation(T.Resize((64, 200)), size=(64, 200)),
]
STOCK = [
    T.RandomRotation([-180, 180]),
    T.RandomRotation([-45, 45], expand=False),
    T.RandomFlip(),
    T.RandomCrop("relative_range", (0.4, 0.4)),
    T.RandomExtent((0.7, 1.3), (0.2, 0.2)),
    T.AugmentationList([T.RandomCrop("absolute", (50, 50)), T.FixedSizeCrop((80, 80))]),
    T.AugmentationList([T.RandomCrop("absolute", (60, 60)), T.RandomRotation([20, 70])]),
]


@pytest.mark.parametrize("transform", [*OURS, *map(StockAugmentation, STOCK)])
def test_masks_and_boxes_stay_on_their_pixels(transform):
    has_changed = False
    for seed in range(8):
        sample, drawn = apply(transform, painted(), seed)
        size = sample.image.shape[:2]
        has_changed |= not np.array_equal(sample.image, painted().image)
        if transform in OURS:
            assert size == tuple(transform.output_size(np.array([90, 120]), drawn))
        is_padding = sample.image[..., 2] > 0
        for label in range(2):
            pixels = (sample.image[..., label] > 127) & ~is_padding
            if label not in sample.classes:
                assert pixels.sum() < 3
                continue
            index = sample.classes.tolist().index(label)
            mask = edge_bitmap(sample.edges[index], *size)
            assert (mask != pixels).sum() <= 0.03 * pixels.sum() + 10
            if pixels.any():
                y, x = pixels.nonzero()
                tight = [x.min(), y.min(), x.max() + 1, y.max() + 1]
                np.testing.assert_allclose(sample.boxes[index], tight, atol=4)
    assert has_changed


def test_a_color_augmentation_leaves_the_objects_alone():
    loose = painted()._replace(boxes=painted().boxes + np.array([-2, -2, 2, 2]))
    sample, _ = apply(StockAugmentation(T.RandomBrightness(0.5, 0.5)), loose, 0)
    assert sample.image.max() == 127 and np.array_equal(sample.boxes, loose.boxes)


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("relative", (0.55, 0.75)),
        ("relative_range", (0.5, 0.8)),
        ("absolute", (40, 12)),
        ("absolute_range", (8, 24)),
    ],
)
def test_crop_sizes_are_distributed_as_detectron2s(kind, size):
    np.random.seed(0)
    stock, crop = T.RandomCrop(kind, size), RandomCrop(kind, size)
    expected = np.array([stock.get_crop_size((21, 30)) for _ in range(4000)])
    drawn = crop.draw(4000, np.random.default_rng(0))
    sizes = crop.output_size(np.tile([21, 30], (4000, 1)), drawn)
    assert all(set(sizes[:, axis]) == set(expected[:, axis]) for axis in range(2))
    np.testing.assert_allclose(sizes.mean(0), expected.mean(0), atol=0.3)


def test_a_crop_can_fall_anywhere():
    sample = Sample(np.indices((4, 5, 3), np.uint8)[:2, ..., 0].transpose(1, 2, 0))
    crop = RandomCrop("absolute", (3, 3))
    corners = {tuple(apply(crop, sample, seed)[0].image[0, 0]) for seed in range(50)}
    assert corners == set(np.ndindex(2, 3))


def test_jittered_sizes_are_detectron2s():
    for scale in np.linspace(0.1, 2, 20):
        stock = T.ResizeScale(scale, scale, 1024, 1024).get_transform(np.empty((427, 640, 3)))
        size = ResizeScale((0.1, 2), 1024).output_size(np.array([427, 640]), scale)
        assert size.tolist() == [stock.new_h, stock.new_w]


def test_a_crop_drops_an_object_whose_box_it_meets_but_whose_mask_it_misses():
    window = 75, 50, 95, 65
    assert not len(cropped(painted(), *window).boxes)
    without_masks = cropped(painted()._replace(edges=()), *window)
    assert without_masks.boxes.tolist() == [[0, 0, 20, 15]] * 2
