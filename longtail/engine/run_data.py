"""The data that a config asks for."""

import logging
import os
from collections.abc import Hashable, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.checkpoint.digests import digest_of_labelled_images, digest_of_training_annotations
from longtail.config import Stage
from longtail.config.caps import fit_caps
from longtail.data.build import build_batches
from longtail.data.cache import load_store
from longtail.data.copies import shared_images
from longtail.data.datasets import Dataset, all_categories, count_classes, load_dataset
from longtail.data.formats import split_name
from longtail.data.image_names import find_images
from longtail.data.loader import TrainingBatches
from longtail.data.object_centric import ObjectCentric, find_object_centric, new_categories
from longtail.errors import UserError, some
from longtail.mosaicos.mosaic import Mosaics
from longtail.mosaicos.tiles import Tiles, choose_tiles
from longtail.structures.classes import FREQUENCY_GROUPS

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


def choose_splits(cfg: CfgNode, key: str) -> None:
    """Where DATASETS.TRAIN or DATASETS.TEST names a dataset of several splits, chooses one."""
    role = "train" if key == "TRAIN" else "val"
    for node in (cfg, *cfg.STAGES.values()):
        if key in (data := node.get("DATASETS", {})):
            image_root = data.get("IMAGE_ROOT", cfg.DATASETS.IMAGE_ROOT)
            data[key] = tuple(split_name(name, role, image_root) for name in data[key])


def fit_caps_to(cfg: CfgNode, datasets: Sequence[Dataset]) -> None:
    stores = [dataset.store for dataset in datasets]
    max_objects = max(int(np.diff(store.object_starts).max()) for store in stores)
    fit_caps(cfg, max_objects, any(store.is_federated for store in stores))


def shows_object_centric(cfg: CfgNode) -> bool:
    """Whether the model is shown object-centric images one by one, and not only in mosaics."""
    return bool(cfg.INPUT.OBJECT_CENTRIC_SIZE and cfg.DATASETS.OBJECT_CENTRIC)


def uses_object_centric(cfg: CfgNode) -> bool:
    return bool(cfg.INPUT.MOSAIC.SHARE) or shows_object_centric(cfg)


class RunData:
    """The datasets of all stages, each opened once, and the classes that they define."""

    def __init__(self, stages: Sequence[Stage], counted: Sequence[str] = ()) -> None:
        """Classes come from every stage, and their statistics from the datasets in `counted`."""
        self._stages, self._open = stages, cache(open_dataset)
        self._shared: dict[Hashable, dict[Hashable, np.ndarray]] = {}  # by test set and source
        self._label_roots: dict[str, str] = {}
        self._find = cache(self._find_object_centric)
        names = dict.fromkeys(
            (name, cfg.DATASETS.IMAGE_ROOT) for _, cfg in stages for name in cfg.DATASETS.TRAIN
        )
        if not all(cfg.DATASETS.TRAIN for _, cfg in stages):
            raise UserError("DATASETS.TRAIN is empty. Give it a dataset's name or annotation file.")
        stores = {name: self._open(name, root).store for name, root in names}
        own = [stores[name] for name in counted if name in stores] or list(stores.values())
        categories = all_categories(list(stores.values()))
        for _, cfg in stages:
            if cfg.DATASETS.ADD_CLASSES and (
                new := new_categories(cfg.DATASETS.OBJECT_CENTRIC, categories)
            ):
                logger.info(
                    f"Classes with no boxes, from their folders: {some([c.name for c in new])}."
                )
                categories += new
        self.classes = count_classes(own, categories)
        self.was_repaired = any(store.repairs for store in own)
        groups = self.classes.frequencies
        counts = (f"{groups.count(group):,} {name}" for group, name in FREQUENCY_GROUPS.items())
        logger.info(f"{len(self.classes):,} classes: {', '.join(counts)}.")

    def train(self, cfg: CfgNode) -> list[Dataset]:
        return [self._open(name, cfg.DATASETS.IMAGE_ROOT) for name in cfg.DATASETS.TRAIN]

    def test(self, cfg: CfgNode) -> list[Dataset]:
        return [self._open(name, cfg.DATASETS.IMAGE_ROOT) for name in cfg.DATASETS.TEST]

    def has_masks(self, cfg: CfgNode) -> bool:
        return cfg.INPUT.MOSAIC.SHARE < 1 and any(data.store.has_masks for data in self.train(cfg))

    @cached_property
    def digests(self) -> dict[str, dict[str, str]]:
        """The content of each stage's training data, by the config key that names it."""

        @cache
        def of_annotations(names: tuple[str, ...], image_root: str) -> str:
            return digest_of_training_annotations([self._open(name, image_root) for name in names])

        digests = {}
        for name, cfg in self._stages:
            own = {"DATASETS.TRAIN": of_annotations(cfg.DATASETS.TRAIN, cfg.DATASETS.IMAGE_ROOT)}
            mosaic = cfg.INPUT.MOSAIC
            if mosaic.SHARE and mosaic.BOXES.endswith(".json"):
                own["INPUT.MOSAIC.BOXES"] = of_annotations((mosaic.BOXES,), "")
            elif uses_object_centric(cfg):
                images = self.object_centric(cfg)
                labels = np.array(self.classes.names, object)[images.labels].tolist()
                own["DATASETS.OBJECT_CENTRIC"] = digest_of_labelled_images(images.paths, labels)
            digests[name] = own
        return digests

    def overlaps(self, stage_number: int) -> list[np.ndarray]:
        """For each of the stage's test sets, the images that it or an earlier stage trains on."""
        sources: dict[Hashable, np.ndarray] = {}
        for _, cfg in self._stages[: stage_number + 1]:
            sources |= {(d.name, cfg.DATASETS.IMAGE_ROOT): d.paths for d in self.train(cfg)}
            if uses_object_centric(cfg):
                key = cfg.DATASETS.OBJECT_CENTRIC, cfg.INPUT.MOSAIC.BOXES
                sources[key] = self.object_centric_paths(cfg)
        cfg, overlaps = self._stages[stage_number].cfg, []
        for test in self.test(cfg):
            known = self._shared.setdefault((test.name, cfg.DATASETS.IMAGE_ROOT), {})
            for source in sources.keys() - known.keys():
                known[source] = shared_images(sources[source], test.paths)
            overlaps.append(np.any([known[source] for source in sources], axis=0))
        return overlaps

    def object_centric_paths(self, cfg: CfgNode) -> np.ndarray:
        """Those that the stage shows, or makes its mosaics of."""
        if cfg.INPUT.MOSAIC.BOXES.endswith(".json"):
            return self._open(cfg.INPUT.MOSAIC.BOXES, "").paths
        return self.object_centric(cfg).paths

    def object_centric(self, cfg: CfgNode) -> ObjectCentric:
        if not cfg.DATASETS.OBJECT_CENTRIC:
            raise UserError(
                "Mosaics need DATASETS.OBJECT_CENTRIC: a folder with one folder a class."
            )
        return self._find(cfg.DATASETS.OBJECT_CENTRIC, cfg.DATASETS.OBJECT_CENTRIC_EXCLUDE)

    def _find_object_centric(self, roots: Sequence[str], exclude: Sequence[str]) -> ObjectCentric:
        images = find_object_centric(roots, self.classes.categories, exclude)
        logger.info(images.coverage(self.classes.names))
        return images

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
            open_dataset=lambda name: self._open(name, self._label_roots.get(name, "")),
        )

    def follow_moved_labels(self, labels: Path, cfg: CfgNode) -> None:
        """Pseudo-labels name their images by relative paths, which moving the run can break."""
        _, missing = find_images(load_store(labels), labels.parent)
        if missing:
            roots = [Path(root).expanduser().resolve() for root in cfg.DATASETS.OBJECT_CENTRIC]
            self._label_roots[str(labels)] = os.path.commonpath(roots)
