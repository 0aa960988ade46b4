"""The order of samples, and the batches made of it."""

from collections import Counter

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.data.datasets import load_coco_json
from detectron2.data.samplers import RepeatFactorTrainingSampler
from helpers import smoke_arguments

from longtail.config import load_config, stages_of
from longtail.data.loader import TrainingBatches, load_ahead
from longtail.data.samplers import class_first_factors, repeat_factors
from longtail.data.selection import few_shot
from longtail.engine.run_data import RunData


def batches_of(shapes, settings):
    cfg = load_config("smoke", smoke_arguments(shapes, "unused", {"STAGES": "{}"} | settings)[2:])
    stages = stages_of(cfg)
    return RunData(stages).batches(stages[0].cfg, 0, 32), cfg


def test_repeat_factors_are_detectron2s(shapes):
    records = [r for r in load_coco_json(shapes / "train.json", "") if r["annotations"]]
    expected = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(records, 0.3)
    batches, _ = batches_of(shapes, {"DATALOADER.REPEAT_THRESHOLD": 0.3})
    np.testing.assert_allclose(batches.streams[0].source.factors, expected, rtol=1e-6)


@pytest.mark.parametrize("total", [500, 100_000])
def test_a_class_in_four_images_is_repeated_five_times_at_any_size(total):
    classes = (np.arange(total) < 4).astype(int)
    factors = repeat_factors(np.arange(total), classes, total, 100 / total)
    assert factors[0] == pytest.approx(5) and factors[-1] == 1


def test_a_threshold_that_repeats_nothing_is_reported(shapes, caplog):
    batches_of(shapes, {"DATALOADER.REPEAT_THRESHOLD": 0.001})
    assert "repeats none" in caplog.text


def test_class_first_sampling_gives_each_class_an_equal_share():
    factors = class_first_factors(np.array([0, 1, 2, 2, 3]), np.array([0, 0, 0, 0, 1]), 4)
    assert factors.tolist() == pytest.approx([2 / 3, 2 / 3, 2 / 3, 2])


def test_few_shot_keeps_at_most_so_many_of_each():
    classes = np.array([0, 1, 0, 0, 2, 0, 1])
    assert np.bincount(classes[few_shot(classes, 2, np.random.default_rng(0))]).tolist() == [
        2,
        2,
        1,
    ]


def test_images_are_drawn_at_their_rates(shapes):
    (stream,) = batches_of(shapes, {"DATALOADER.REPEAT_THRESHOLD": 0.3})[0].streams
    drawn = Counter(int(plan.entries[row, 0]) for plan, row in map(stream.locate, range(20_000)))
    factors = stream.source.factors
    np.testing.assert_allclose(
        [drawn[n] for n in range(len(factors))], 20_000 * factors / factors.sum(), rtol=0.1
    )


def tensors(data):
    return [(*part[:-1], *part.outlines[:2]) for part in data.parts]


def test_a_step_depends_on_nothing_but_its_number(shapes):
    settings = {"INPUT.MOSAIC.SHARE": 0.5, "SOLVER.IMS_PER_BATCH": 4, "INPUT.PASTE": 1}
    whole, _ = batches_of(shapes, settings)
    expected = [tensors(whole(step)) for step in range(70)]
    later = load_ahead(batches_of(shapes, settings)[0], range(60, 70), 2, torch.device("cpu"))
    torch.testing.assert_close([tensors(data) for data in later], expected[60:], atol=0, rtol=0)
    assert whole(0).parts[0].is_pseudo.tolist() == [False, False, True, True]
    other = batches_of(shapes, settings | {"SEED": 2})[0](0).parts[0]
    assert other.boxes.sum() != whole(0).parts[0].boxes.sum()


def test_processes_and_parts_divide_the_same_batch(shapes):
    whole, _ = batches_of(shapes, {"SOLVER.IMS_PER_BATCH": 4})
    pieces = [
        part
        for rank in range(2)
        for part in TrainingBatches(whole.streams, 32, rank, 2, 2)(5).parts
    ]
    sums = sorted(int(piece.images.sum()) for piece in pieces)
    assert sums == sorted(whole(5).parts[0].images.sum((1, 2, 3)).tolist())


def test_mosaics_among_scenes_add_no_padding(shapes):
    batches, _ = batches_of(shapes, {"INPUT.MOSAIC.SHARE": 0.5, "SOLVER.IMS_PER_BATCH": 4})
    for (batch,), _ in map(batches, range(20)):
        assert (batch.sizes[2:] <= batch.sizes[:2].amax(0)).all()
        corners = batch.boxes[2:, :, 2:].amax(1)  # the last tile's box ends where the picture does
        torch.testing.assert_close(corners, batch.sizes[2:].flip(1).float())


def test_batches_hold_images_of_one_size(shapes):
    batches, _ = batches_of(shapes, {"INPUT.MIN_SIZE_TRAIN": [32, 64], "SOLVER.IMS_PER_BATCH": 4})
    assert sum(len(batches(step).parts[0].sizes.unique(dim=0)) > 1 for step in range(10)) <= 1


@pytest.mark.parametrize("flip", ["horizontal", "vertical"])
def test_a_sample_is_what_detectron2s_mapper_makes(flip, shapes):
    batches, cfg = batches_of(
        shapes,
        {
            "INPUT.MIN_SIZE_TRAIN": 150,
            "INPUT.MAX_SIZE_TRAIN": 999,
            "INPUT.RANDOM_FLIP": flip,
            "INPUT.FORMAT": "RGB",
        },
    )
    (stream,), stock = batches.streams, DatasetMapper(cfg, True)
    stock.augmentations.augs[1].prob = 1
    ours = stream.mapper.flip(stream.source.load(np.array([0]), 150, np.random.default_rng(0)))
    theirs = stock(
        load_coco_json(shapes / "train.json", shapes / "images")[stream.source.images[0]]
    )
    assert np.abs(ours.image - theirs["image"].permute(1, 2, 0).numpy().astype(int)).mean() < 1
    np.testing.assert_allclose(ours.boxes, theirs["instances"].gt_boxes.tensor, atol=1e-3)
    np.testing.assert_allclose(
        ours.edges[0][:, :2].ravel(), theirs["instances"].gt_masks.polygons[0][0], atol=1e-3
    )
