"""The data that a config asks for."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.config import Stage
from longtail.console import Progress
from longtail.data.datasets import (
    Dataset,
    all_categories,
    count_classes,
    inspect_images,
    load_dataset,
    object_labels,
)
from longtail.data.images import BrokenImage
from longtail.data.loader import TrainingBatches
from longtail.data.mapper import Mapper
from longtail.data.samplers import AUTO_REPEAT_IMAGES, class_first_factors, repeat_factors
from longtail.data.selection import few_shot
from longtail.data.sources import Mosaics, Scenes, Source, Tiles
from longtail.data.stream import Stream
from longtail.data.transforms.copy_paste import PastedScenes
from longtail.errors import UserError, some
from longtail.mosaicos.mosaic import FixedTiles, LabelledTiles, fixed_boxes
from longtail.mosaicos.object_centric import ObjectCentric, find_object_centric
from longtail.structures.classes import FREQUENCY_GROUPS, Classes

logger = logging.getLogger(__name__)


def open_dataset(name: str, image_root: str) -> Dataset:
    """Loads a dataset, and says what is in it. The first process fills the cache for the rest."""
    if comm.is_main_process():
        dataset = load_dataset(name, image_root)
    comm.synchronize()
    if not comm.is_main_process():
        dataset = load_dataset(name, image_root)
    store = dataset.store
    logger.info(f"{name}: {len(store):,} images, {len(store.category):,} objects.")
    for repair, count in store.repairs.items():
        logger.warning(f"{name}: {repair}: {count:,}.")
    return dataset


def check_test_set(dataset: Dataset, classes: Classes) -> None:
    labels = dataset.labels(classes.names)
    if (labels < 0).all():
        raise UserError(f"{dataset.name} has none of the model's classes ({some(classes.names)}).")
    unknown = [
        dataset.store.categories[n].name for n in np.unique(dataset.store.category) if labels[n] < 0
    ]
    if unknown:
        logger.warning(f"{dataset.name} has classes that the model has not: {some(unknown)}.")


def check_images(dataset: Dataset) -> None:
    """Decodes every picture, as evaluation will, so that a broken one stops the run at once."""
    progress = Progress(f"Checking the pictures of {dataset.name}", len(dataset))
    for result in inspect_images(dataset.paths, dataset.sizes):
        if isinstance(result, BrokenImage):
            raise result
        progress.advance()


class RunData:
    """The datasets of all stages, each opened once, and the classes that they define."""

    def __init__(self, stages: Sequence[Stage], counted: Sequence[str] = ()) -> None:
        """Classes come from every stage, and their statistics from the datasets in `counted`."""
        self._open = cache(open_dataset)
        self._find = cache(self._find_object_centric)
        names = dict.fromkeys(
            (name, cfg.DATASETS.IMAGE_ROOT) for _, cfg in stages for name in cfg.DATASETS.TRAIN
        )
        if not all(cfg.DATASETS.TRAIN for _, cfg in stages):
            raise UserError("DATASETS.TRAIN is empty. Give it a dataset's name or annotation file.")
        stores = {name: self._open(name, root).store for name, root in names}
        own = [stores[name] for name in counted if name in stores] or list(stores.values())
        self.classes = count_classes(own, all_categories(list(stores.values())))
        groups = self.classes.frequencies
        counts = (f"{groups.count(group):,} {name}" for group, name in FREQUENCY_GROUPS.items())
        logger.info(f"{len(self.classes):,} classes: {', '.join(counts)}.")

    def train(self, cfg: CfgNode) -> list[Dataset]:
        return [self._open(name, cfg.DATASETS.IMAGE_ROOT) for name in cfg.DATASETS.TRAIN]

    def test(self, cfg: CfgNode) -> list[Dataset]:
        return [self._open(name, cfg.DATASETS.IMAGE_ROOT) for name in cfg.DATASETS.TEST]

    def has_masks(self, cfg: CfgNode) -> bool:
        return cfg.INPUT.MOSAIC.SHARE < 1 and any(data.store.has_masks for data in self.train(cfg))

    def object_centric(self, cfg: CfgNode) -> ObjectCentric:
        if not cfg.DATASETS.OBJECT_CENTRIC:
            raise UserError(
                "Mosaics need DATASETS.OBJECT_CENTRIC: a folder with one folder a class."
            )
        return self._find(cfg.DATASETS.OBJECT_CENTRIC, cfg.DATASETS.OBJECT_CENTRIC_EXCLUDE)

    def _find_object_centric(self, roots: Sequence[str], exclude: Sequence[str]) -> ObjectCentric:
        pictures = find_object_centric(roots, self.classes.categories, exclude)
        logger.info(pictures.coverage(self.classes.names))
        return pictures

    def batches(self, cfg: CfgNode, stage_number: int, size_divisibility: int) -> TrainingBatches:
        world, size = comm.get_world_size(), cfg.SOLVER.IMS_PER_BATCH
        mosaics, apart = round(cfg.INPUT.MOSAIC.SHARE * size), cfg.MODEL.SELF_TRAINING.ENABLED
        if any(count % (world * cfg.SOLVER.ACCUMULATE) for count in (size, mosaics * apart)):
            each = ", and its share of mosaics," * apart
            raise UserError(
                f"SOLVER.IMS_PER_BATCH {size}{each} must be a multiple of the number of "
                f"processes ({world}) times SOLVER.ACCUMULATE ({cfg.SOLVER.ACCUMULATE})."
            )
        with_masks = (cfg.MODEL.MASK_ON and "mask" in cfg.MODEL.LOSSES) or cfg.INPUT.PASTE > 0
        mapper = Mapper(
            cfg.INPUT.MAX_SIZE_TRAIN, cfg.INPUT.FORMAT == "RGB", cfg.INPUT.RANDOM_FLIP, with_masks
        )
        sides: Any = cfg.INPUT.MIN_SIZE_TRAIN
        if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range":
            sides = range(min(sides), max(sides) + 1)
        sources = [(self._scenes, size - mosaics), (self._mosaics, mosaics)]
        streams = [
            Stream(
                make(cfg, mapper),
                mapper,
                seed=(cfg.SEED, stage_number, number),
                batch_size=count,
                sides=sides,
                group_by_shape=cfg.DATALOADER.ASPECT_RATIO_GROUPING,
            )
            for number, (make, count) in enumerate(sources)
            if count
        ]
        rank, parts = comm.get_rank(), cfg.SOLVER.ACCUMULATE
        return TrainingBatches(streams, size_divisibility, rank, world, parts, apart)

    def _scenes(self, cfg: CfgNode, mapper: Mapper) -> Source:
        datasets, loader = self.train(cfg), cfg.DATALOADER
        labels, groups = object_labels(datasets, self.classes.names), cfg.DATASETS.TRAIN_GROUPS
        labels[~np.isin(self.classes.frequencies, list(groups))[labels]] = -1
        if shots := cfg.DATASETS.TRAIN_SHOTS:
            labels[~few_shot(labels, shots, np.random.default_rng(cfg.SEED))] = -1
        if not (labels >= 0).any():
            within = f" in DATASETS.TRAIN_GROUPS {groups}" * (len(groups) < 3)
            raise UserError(f"DATASETS.TRAIN has no objects{within}: {some(cfg.DATASETS.TRAIN)}.")
        arguments = datasets, labels, mapper, loader.FILTER_EMPTY_ANNOTATIONS
        pastes = cfg.INPUT.PASTE * self.has_masks(cfg)
        scenes = PastedScenes(*arguments, pastes) if pastes else Scenes(*arguments)
        if loader.SAMPLER_TRAIN == "ClassFirst":
            scenes.factors = class_first_factors(*scenes.objects(), len(scenes))
        elif loader.SAMPLER_TRAIN == "RepeatFactorTrainingSampler":
            threshold = loader.REPEAT_THRESHOLD
            if threshold == "auto":
                threshold = AUTO_REPEAT_IMAGES / len(scenes)
            scenes.factors = repeat_factors(*scenes.objects(), len(scenes), threshold)
            if scenes.factors.max() == 1 and loader.REPEAT_THRESHOLD != "auto":
                logger.warning(
                    f"DATALOADER.REPEAT_THRESHOLD {threshold} repeats none of these "
                    f"{len(scenes):,} images. The value auto suits any number of them."
                )
        return scenes

    def _mosaics(self, cfg: CfgNode, mapper: Mapper) -> Source:
        mosaic = cfg.INPUT.MOSAIC
        tiles: Tiles
        if mosaic.BOXES.endswith(".json"):
            tiles = LabelledTiles(self._open(mosaic.BOXES, ""), self.classes.names)
        else:  # before a stage has made its pseudo-labels, fixed boxes stand in for its checks
            tiles = FixedTiles(self.object_centric(cfg), fixed_boxes(mosaic.BOXES, mosaic.CROP))
        return Mosaics(tiles, mosaic.GRID, mosaic.SAME_CLASS, mapper, mosaic.TEACH == "all")
