"""The data that a config asks for."""

import logging
from collections.abc import Sequence
from functools import cache

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.config import Stage
from longtail.console import Progress
from longtail.data.build import build_batches
from longtail.data.datasets import (
    Dataset,
    all_categories,
    count_classes,
    inspect_images,
    load_dataset,
)
from longtail.data.images import BrokenImage
from longtail.data.loader import TrainingBatches
from longtail.errors import UserError, some
from longtail.mosaicos.mosaic import Mosaics
from longtail.mosaicos.object_centric import ObjectCentric, find_object_centric
from longtail.mosaicos.tiles import Tiles, choose_tiles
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
        mosaics = Mosaics.from_config(cfg, self._tiles(cfg)) if cfg.INPUT.MOSAIC.SHARE else None
        datasets = self.train(cfg)
        return build_batches(cfg, stage_number, datasets, self.classes, size_divisibility, mosaics)

    def _tiles(self, cfg: CfgNode) -> Tiles:
        return choose_tiles(
            cfg.INPUT.MOSAIC.BOXES,
            cfg.INPUT.MOSAIC.CROP,
            self.classes.names,
            find_images=lambda: self.object_centric(cfg),
            open_dataset=lambda name: self._open(name, ""),
        )
