import torch
import torch.nn.functional as F
from helpers import random_boxes
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import nms

from longtail import ops
from longtail.ops import windows

seeds = st.integers(0, 2**16)


@given(seeds, st.integers(6, 20), st.integers(6, 20))
def test_crops_are_bilinear_where_they_enlarge(seed, height, width):
    torch.manual_seed(seed)
    maps, boxes = torch.randn(2, 3, height, width), random_boxes(2, 4, extent=14.0) - 2
    expected = windows.crop_pixels(maps, boxes, 8).view(2, 4, 3, 8, 8)
    shared = windows.crop_map(maps.permute(0, 2, 3, 1), boxes, 8).permute(0, 1, 4, 2, 3)
    own = windows.crop_own_maps(maps[:, None].expand(-1, 4, -1, -1, -1), boxes, 8)
    for crops in (shared, own):
        torch.testing.assert_close(crops, expected, atol=1e-4, rtol=0)


def test_crops_average_where_they_shrink():
    stripes = (torch.arange(64.0) % 2).expand(1, 64, 64)[..., None]
    crops = windows.crop_map(stripes, torch.tensor([[[8.0, 8, 56, 56]]]), 6)
    torch.testing.assert_close(crops, torch.full_like(crops, 0.5))


def test_given_sizes_a_crop_repeats_the_edge_and_never_reads_the_padding():
    pixels = F.pad(torch.ones(1, 1, 5, 7), (0, 3, 0, 3), value=9)
    crops = windows.crop_pixels(
        pixels, torch.tensor([[[-4.0, -4, 12, 12]]]), 8, torch.tensor([[5, 7]])
    )
    torch.testing.assert_close(crops, torch.ones_like(crops))


@given(seeds, st.integers(1, 40), st.integers(1, 50))
def test_the_distinct_best_are_those_of_nms(seed, total, count):
    torch.manual_seed(seed)
    boxes, scores = random_boxes(1, total), torch.rand(1, total) - 0.2
    places, valid = ops.distinct_best(boxes, scores, 50, 0.5, count)
    expected = nms(boxes[0], scores[0], 0.5)
    assert places.shape == (1, count) and places.max() < total
    assert places[valid].tolist() == expected[scores[0, expected] >= 0][:count].tolist()


def test_draws_follow_their_weights():
    weights = torch.tensor([[1.0, 0, 3, 0]])
    shares = ops.draw_by_weight(weights, 4000, replace=True)[0].bincount(minlength=4) / 4000
    torch.testing.assert_close(shares, weights[0] / 4, atol=0.02, rtol=0)
    assert set(ops.draw_by_weight(weights, 2, replace=False)[0].tolist()) == {0, 2}
