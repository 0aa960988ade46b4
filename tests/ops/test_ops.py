"""Each op against detectron2, torchvision or pycocotools."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import paste_masks_in_image
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes, PolygonMasks, pairwise_iou
from helpers import random_boxes, random_polygon, random_pyramid
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from torchvision.ops import nms as reference_nms

from longtail import ops
from longtail.ops.nms import _with_fixed_shapes
from longtail.ops.outlines import bitmap_edges, polygon_edges
from longtail.ops.pyramid import _with_torchvision

seeds = st.integers(0, 2**31)


@given(seeds, st.lists(st.integers(0, 9), min_size=1, max_size=3), st.booleans())
def test_match_equals_detectron2s_matcher(seed, counts, whole):
    torch.manual_seed(seed)
    boxes, objects = random_boxes(1, 50, whole=whole), random_boxes(len(counts), 9, whole=whole)
    iou, index, is_best = ops.match(boxes, objects, torch.tensor(counts))
    labels = torch.where((iou >= 0.7) | is_best, 1, torch.where(iou < 0.3, 0, -1))
    for image, count in enumerate(counts):
        quality = pairwise_iou(Boxes(objects[image, :count]), Boxes(boxes[0]))
        their_index, their_labels = Matcher([0.3, 0.7], [0, -1, 1], True)(quality)
        assert index[image].tolist() == their_index.tolist()
        assert labels[image].tolist() == their_labels.tolist()


@given(seeds, st.integers(1, 40), st.integers(1, 20), st.integers(0, 10))
def test_sample_draws_as_many_as_detectron2(seed, length, total, max_positive):
    torch.manual_seed(seed)
    labels = torch.randint(-1, 2, (3, length))
    index, positive, valid = ops.sample(labels == 1, labels == 0, total, max_positive)
    for row in range(3):
        positives = min(int((labels[row] == 1).sum()), max_positive, total)
        negatives = min(int((labels[row] == 0).sum()), total - positives)
        drawn = index[row, valid[row]]
        assert labels[row, drawn].tolist() == [1] * positives + [0] * negatives
        assert len(drawn.unique()) == len(drawn)
        assert positive[row].nonzero()[:, 0].tolist() == list(range(positives))


def test_sample_is_uniform():
    positive = torch.arange(10).expand(4000, -1) < 5
    index = ops.sample(positive, ~positive, 4, 2).chosen
    assert (index.flatten().bincount() / 4000).tolist() == pytest.approx([0.4] * 10, abs=0.03)


@pytest.mark.parametrize("form", [ops.nms, _with_fixed_shapes])
@given(seed=seeds, count=st.integers(1, 60), whole=st.booleans())
def test_nms_equals_torchvisions_for_each_label(form, seed, count, whole):
    torch.manual_seed(seed)
    boxes, valid = random_boxes(2, count, whole=whole), torch.rand(2, count) < 0.8
    labels = torch.randint(0, 2, (2, count)) * 1202
    expected = torch.zeros_like(valid)
    for row, label in np.ndindex(2, 2):
        index = (valid[row] & (labels[row] == label * 1202)).nonzero()[:, 0]
        expected[row, index[reference_nms(boxes[row, index], -index.float(), 0.25)]] = True
    assert form(boxes, valid, labels, 0.25).equal(expected)


@given(seeds)
def test_encode_boxes_equals_detectron2s(seed):
    torch.manual_seed(seed)
    source, target, weights = random_boxes(20), random_boxes(20), (10.0, 9.0, 5.0, 4.0)
    expected = Box2BoxTransform(weights).get_deltas(source, target)
    torch.testing.assert_close(ops.encode_boxes(source, target, weights), expected)


@pytest.mark.parametrize("form", [ops.read_pyramid, _with_torchvision])
@given(seed=seeds, sampling_ratio=st.sampled_from([0, 2]), extent=st.sampled_from([60, 300, 1500]))
def test_pooling_and_its_gradient_equal_detectron2s(form, seed, sampling_ratio, extent):
    torch.manual_seed(seed)
    _, pyramid = random_pyramid()
    pyramid.pixels.requires_grad_()
    boxes, valid = random_boxes(2, 6, extent=extent, whole=seed % 2) - 9, torch.rand(2, 6) < 0.7
    regions = ops.Pooler(3, sampling_ratio, 2, 5).regions(boxes, valid)
    pooler = ROIPooler(3, [1 / 4, 1 / 8, 1 / 16, 1 / 32], sampling_ratio, "ROIAlignV2")
    expected = pooler(
        pyramid.maps, [Boxes(part[keep]) for part, keep in zip(boxes, valid, strict=True)]
    )
    (found,), weights = form(pyramid, [regions], None), torch.randn(expected.shape)
    results = [(x, torch.autograd.grad(x, pyramid.pixels, weights)) for x in (found, expected)]
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)


def test_neighbours_are_a_convolutions_patches():
    maps, pyramid = random_pyramid(side=64)
    index, on_map = pyramid.neighbours(torch.arange(sum(pyramid.areas)).expand(2, -1))
    patches = ops.read_pyramid(pyramid, [], index)[0] * on_map[..., None]
    expected = torch.cat([F.unfold(level, 3, padding=1) for level in maps], 2)
    assert patches.equal(expected.unflatten(1, (4, 9)).permute(0, 3, 2, 1))


def rasterize(edges, boxes, size):
    outlines = ops.Outlines.pack([edges], len(edges))
    return ops.rasterize(outlines, outlines.spans[0], boxes, size)


def test_polygons_are_drawn_as_pycocotools_draws_them():
    rng, boxes = np.random.default_rng(0), random_boxes(500)
    # They cross themselves and each other, and reach outside the box.
    masks = [
        [random_polygon(rng, np.add(box, (-9, -9, 9, 9))) for _ in "ab"] for box in boxes.numpy()
    ]
    ours = rasterize([polygon_edges(mask) for mask in masks], boxes, 28)
    assert (ours != PolygonMasks(masks).crop_and_resize(boxes, 28)).float().mean() < 1e-4


@given(seeds, st.integers(1, 12), st.floats(0, 1))
def test_a_bitmaps_edges_give_the_bitmap_back(seed, side, density):
    mask = np.random.default_rng(seed).random((side, side)) < density
    ours = rasterize([bitmap_edges(mask)], torch.tensor([[0.0, 0, side, side]]), side)
    assert (ours[0].numpy() == mask).all()


@given(seeds, st.integers(1, 300), st.integers(1, 300), st.sampled_from([0.0, 0.7, 1.0, 9.0]))
def test_encoded_masks_equal_pasted_ones(seed, height, width, brightness):
    torch.manual_seed(seed)
    masks, sizes = (torch.rand(5, 6, 6) * brightness).clamp(max=1), torch.tensor([[height, width]])
    boxes = random_boxes(5, extent=1) * torch.tensor([width, height] * 2) * 0.5
    boxes[0] = torch.tensor([0, 0, width, height])
    ours = ops.encode_masks(masks, boxes, sizes.expand(5, 2))
    at_least, at_most = (  # a value within rounding of 0.5 may go either way
        paste_masks_in_image(masks, boxes, (height, width), 0.5 + d).numpy() for d in (1e-5, -1e-5)
    )
    for counts, low, high in zip(ours, at_least, at_most, strict=True):
        decoded = coco_mask.decode({"size": [height, width], "counts": counts})
        assert (low <= decoded).all() and (decoded <= high).all()
        assert coco_mask.encode(np.asfortranarray(decoded))["counts"].decode() == counts


def test_no_masks_encode_to_nothing():
    assert ops.encode_masks(torch.zeros(0, 4, 4), torch.zeros(0, 4), torch.zeros(0, 2)) == []
