"""The order of samples, and the batches made of it."""

import random
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.data.datasets import load_coco_json
from detectron2.data.samplers import RepeatFactorTrainingSampler
from helpers import read_json, smoke_arguments, write_json

from longtail.config import load_config, stages_of, validate
from longtail.data.loader import TrainingBatches, load_ahead
from longtail.data.samplers import SAMPLER_REGISTRY, Sampler, class_first_factors, repeat_factors
from longtail.data.selection import few_shot
from longtail.data.transforms import TRANSFORM_REGISTRY, Transform
from longtail.engine.run_data import RunData
from longtail.errors import UserError


def batches_of(shapes, settings):
    cfg = load_config("smoke", smoke_arguments(shapes, "unused", {"STAGES": "{}"} | settings)[2:])
    stages = stages_of(cfg)
    return RunData(stages).batches(stages[0].cfg, 0, 32), cfg


def test_repeat_factors_are_detectron2s(shapes):
    records = [r for r in load_coco_json(shapes / "train.json", "") if r["annotations"]]
    expected = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(records, 0.3)
    batches, _ = batches_of(shapes, {"DATALOADER.REPEAT_THRESHOLD": 0.3})
    np.testing.assert_allclose(batches.streams[0].epochs.__self__.factors, expected, rtol=1e-6)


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
    drawn = Counter(int(plan.entries[row]) for plan, row in map(stream.locate, range(20_000)))
    factors = stream.epochs.__self__.factors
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
        corners = batch.boxes[2:, :, 2:].amax(1)  # the last tile's box ends where the image does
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
    ours = stream.pipeline(partial(stream.source.load, 0), [150, True], np.random.default_rng(0))
    theirs = stock(
        load_coco_json(shapes / "train.json", shapes / "images")[stream.source.images[0]]
    )
    assert np.abs(ours.image - theirs["image"].permute(1, 2, 0).numpy().astype(int)).mean() < 1
    np.testing.assert_allclose(ours.boxes, theirs["instances"].gt_boxes.tensor, atol=1e-3)
    np.testing.assert_allclose(
        ours.edges[0][:, :2].ravel(), theirs["instances"].gt_masks.polygons[0][0], atol=1e-3
    )


PASTING = {"INPUT.PASTE": 2, "INPUT.MIN_SIZE_TRAIN": 96, "INPUT.MAX_SIZE_TRAIN": 200}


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
    sample = stream.pipeline(
        partial(stream.source.load, 0), [96, 0, False], np.random.default_rng(0)
    )
    assert len(sample.boxes) == len(dataset.store.objects(kept))


MIXED = {"INPUT.MOSAIC.SHARE": 0.25, "SOLVER.IMS_PER_BATCH": 4, "INPUT.PASTE": 1}


@TRANSFORM_REGISTRY.register()
def stock_augmentations(cfg, source):
    return [T.RandomBrightness(0.5, 1.5), T.RandomRotation([-30, 30])]


@TRANSFORM_REGISTRY.register()
class GlobalNoise(Transform):
    def __call__(self, sample, context):
        sample.image[0, 0] = random.randrange(256), torch.randint(256, ()), np.random.randint(256)
        return sample


@TRANSFORM_REGISTRY.register()
class UndeclaredHalving(Transform):
    def __call__(self, sample, context):
        return sample._replace(image=sample.image[::2])


TRANSFORM_REGISTRY.register(T.RandomContrast)


@SAMPLER_REGISTRY.register()
class OneSceneAnEpoch(Sampler):
    def epoch(self, number, rng):
        return [number] * 2


def test_transforms_that_use_global_generators_keep_the_stream_pure(shapes):
    settings = MIXED | {"INPUT.TRANSFORMS": "[stock_augmentations, GlobalNoise]"}
    batches, _ = batches_of(shapes, settings)
    np.random.seed(0)
    state, made = torch.get_rng_state(), [batches(step) for step in range(6)]
    assert np.random.rand() == np.random.RandomState(0).rand() and torch.get_rng_state().equal(
        state
    )
    later = load_ahead(batches_of(shapes, settings)[0], range(2, 6), 2, torch.device("cpu"))
    torch.testing.assert_close(
        list(map(tensors, later)), list(map(tensors, made[2:])), atol=0, rtol=0
    )
    noise = torch.stack([data.parts[0].images[0, 0, 0] for data in made])
    assert all(len(channel.unique()) > 3 for channel in noise.T)


def test_a_standard_transform_can_be_given_another_place(shapes):
    (stream,) = batches_of(shapes, {"INPUT.TRANSFORMS": "[GlobalNoise, random_flip]"})[0].streams
    names = [type(transform).__name__ for transform in stream.pipeline.transforms]
    assert names == ["ResizeShortestEdge", "GlobalNoise", "RandomFlip"]


def test_a_registered_sampler_chooses_the_scenes(shapes):
    settings = {"DATALOADER.SAMPLER_TRAIN": "OneSceneAnEpoch", "SOLVER.IMS_PER_BATCH": 2}
    (stream,) = batches_of(shapes, settings)[0].streams
    assert [plan.entries[row] for plan, row in map(stream.locate, range(6))] == [0, 0, 1, 1, 2, 2]
    with pytest.raises(UserError, match="SAMPLER_TRAIN must give each epoch"):
        stream.locate(1000)


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("INPUT.TRANSFORMS", "UndeclaredHalving", "UndeclaredHalving.*must declare it"),
        ("INPUT.TRANSFORMS", "GlobalNois", "INPUT.TRANSFORMS.*Did you mean GlobalNoise"),
        ("INPUT.TRANSFORMS", "RandomContrast", "RandomContrast.*Register a function"),
        ("DATALOADER.SAMPLER_TRAIN", "ClassFrist", "SAMPLER_TRAIN.*Did you mean ClassFirst"),
    ],
)
def test_a_bad_component_is_named(key, name, message, shapes):
    with pytest.raises(UserError, match=message):
        batches_of(shapes, {key: name})[0](0)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("INPUT.CROP", "{ENABLED: True, TYPE: center}"),
        ("INPUT.CROP", "{ENABLED: True, SIZE: [300, 300]}"),
        ("INPUT.CROP", "{ENABLED: True, TYPE: absolute}"),
        ("INPUT.CROP", "{ENABLED: True, TYPE: absolute_range, SIZE: [600, 384]}"),
        ("INPUT.SCALE_JITTER.RANGE", "[2, 0.1]"),
        ("INPUT.SCALE_JITTER.SIZE", 0),
        ("INPUT.RANDOM_FLIP", "diagonal"),
    ],
)
def test_transforms_check_their_keys(key, value):
    with pytest.raises(UserError, match=key):
        validate(load_config("smoke", [key, value]))


def test_large_scale_jitter_gives_one_shape_and_many_scales(shapes):
    jitter = load_config("parts/lsj").INPUT.SCALE_JITTER
    settings = {"INPUT.SCALE_JITTER.ENABLED": jitter.ENABLED, "INPUT.SCALE_JITTER.SIZE": 64}
    batches, _ = batches_of(shapes, MIXED | settings)
    assert all((batches(step).parts[0].sizes == 64).all() for step in range(10))
    (stream,) = batches_of(shapes, settings)[0].streams
    for position in range(40):
        plan, row = stream.locate(position)
        is_padding = (stream.sample(position, {}).image == 128).all((0, 2))
        assert 64 - is_padding.sum() == min(round(64 * plan.draws[0][row]), 64)
    assert 0.1 <= plan.draws[0].min() < 0.3 and 1.8 < plan.draws[0].max() <= 2


def test_a_crop_comes_before_the_resize_and_batches_are_grouped_by_the_result(shapes):
    crop = "{ENABLED: True, TYPE: absolute_range, SIZE: [30, 90]}"
    settings = PASTING | {
        "INPUT.CROP": crop,
        "INPUT.MAX_SIZE_TRAIN": 999,
        "SOLVER.IMS_PER_BATCH": 4,
    }
    (stream,) = batches_of(shapes, settings)[0].streams
    sizes = stream.locate(0)[0].sizes
    assert [stream.sample(n, {}).image.shape[:2] for n in range(len(sizes))] == list(
        map(tuple, sizes)
    )
    assert (sizes.min(1) == 96).all() and len(np.unique(sizes, axis=0)) > 20
    is_tall = (-(-sizes // 32) @ [1, -1] > 0).reshape(-1, 4)
    assert (is_tall.any(1) != is_tall.all(1)).sum() <= 1
