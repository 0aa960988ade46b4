import numpy as np
import pytest
import torch
import torch.nn.functional as F

from longtail import ops
from longtail.data.outlines import mask_edges
from longtail.modeling.decoupled.augmentation import TokenAugmentation
from longtail.structures.batch import Sample, collate


def wedge(height, width, box):
    """An image that is white in a box, whose mask is the box's upper left half."""
    (left, top, right, bottom), image = box, np.zeros((height, width, 3), np.uint8)
    image[top:bottom, left:right] = 255
    edges = mask_edges([[left, top, right, top, left, bottom]])
    return Sample(image, np.array([box], float), np.array([3]), [edges])


@pytest.mark.parametrize("seed", range(8))
def test_tokens_pixels_boxes_and_masks_move_together(seed):
    torch.manual_seed(seed)
    samples = [wedge(90, 128, (32, 24, 72, 64)), wedge(70, 101, (48, 24, 80, 48))]
    batch = collate([*samples, Sample(samples[0].image)], 8).select(torch.tensor([1, 2, 0]))
    pixels = batch.images.permute(0, 3, 1, 2) / 255
    augmentation = TokenAugmentation(3, 8, flip=True, zoom=1.25)
    augmentation.fit(*[given := torch.randn(500, 3), given * torch.tensor([1, 1, -1])])
    tokens, pixels, moved = augmentation(F.avg_pool2d(pixels, 8).permute(0, 2, 3, 1), pixels, batch)
    assert moved.counts.tolist() == [1, 0, 1]
    for row in (0, 2):
        box, (y, x) = moved.boxes[row, 0], (pixels[row, 0] > 0.5).nonzero().T
        assert (torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1]) - box).abs().max() < 1
        assert (tokens[row, ..., 0] - F.avg_pool2d(pixels[row], 8)[0]).abs().max() < 0.35
        mask = ops.rasterize(moved.outlines, moved.outlines.spans[row], box[None], 16)[0]
        is_flipped = tokens[row, ..., 2].sum() < 0
        assert 0.4 < mask.float().mean() < 0.6 and mask[8, 14 if is_flipped else 1]


def test_an_object_that_is_cropped_away_leaves_the_ground_truth():
    corner, middle = (0, 0, 4, 4), (56, 56, 72, 72)
    sample = Sample(np.zeros((128, 128, 3), np.uint8), np.array([corner, middle]), np.array([0, 1]))
    batch = collate([sample] * 64, 8)
    augmentation = TokenAugmentation(1, 8, flip=False, zoom=2)
    *_, moved = augmentation(torch.zeros(64, 16, 16, 1), torch.zeros(64, 3, 128, 128), batch)
    assert set(moved.counts.tolist()) == {1, 2}
    assert moved.classes[:, 0].equal((moved.counts == 1).long())
