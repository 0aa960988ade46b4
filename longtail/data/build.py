"""The training batches that a stage's config asks for."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.data.datasets import Dataset, object_labels
from longtail.data.loader import TrainingBatches
from longtail.data.samplers import build_sampler
from longtail.data.selection import few_shot
from longtail.data.sources import Scenes, Source
from longtail.data.stream import Epochs, Stream
from longtail.data.transforms import build_pipeline
from longtail.errors import UserError, some
from longtail.structures.classes import Classes


class SampledSource(Source, Protocol):
    """A source that is its own sampler."""

    def epoch(self, number: int, rng: np.random.Generator) -> np.ndarray: ...


def build_batches(
    cfg: CfgNode,
    stage_number: int,
    datasets: Sequence[Dataset],
    classes: Classes,
    size_divisibility: int,
    mosaics: SampledSource | None = None,
) -> TrainingBatches:
    """`mosaics` fill INPUT.MOSAIC.SHARE of each batch, and the images of `datasets` the rest."""
    world, size, parts = comm.get_world_size(), cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.ACCUMULATE
    num_mosaics = round(cfg.INPUT.MOSAIC.SHARE * size) if mosaics else 0
    by_stream = cfg.MODEL.SELF_TRAINING.ENABLED
    if size % (world * parts) or (by_stream and num_mosaics % (world * parts)):
        each = ", and its share of mosaics," if by_stream else ""
        raise UserError(
            f"SOLVER.IMS_PER_BATCH {size}{each} must be a multiple of the number of "
            f"processes ({world}) times SOLVER.ACCUMULATE ({parts})."
        )

    def stream(number: int, source: Source, epochs: Epochs, batch_size: int) -> Stream:
        return Stream(
            source,
            epochs,
            build_pipeline(cfg, source),
            seed=(cfg.SEED, stage_number, number),
            batch_size=batch_size,
            group_by_shape=cfg.DATALOADER.ASPECT_RATIO_GROUPING,
        )

    streams = []
    if num_mosaics < size:
        scenes = build_scenes(cfg, datasets, classes)
        streams.append(stream(0, scenes, build_sampler(cfg, scenes).epoch, size - num_mosaics))
        learns_masks = cfg.MODEL.MASK_ON and "mask" in cfg.MODEL.LOSSES
        scenes.with_masks = learns_masks or streams[0].pipeline.needs_masks
    if mosaics and num_mosaics:
        streams.append(stream(1, mosaics, mosaics.epoch, num_mosaics))
    return TrainingBatches(streams, size_divisibility, comm.get_rank(), world, parts, by_stream)


def build_scenes(cfg: CfgNode, datasets: Sequence[Dataset], classes: Classes) -> Scenes:
    labels, groups = object_labels(datasets, classes.names), cfg.DATASETS.TRAIN_GROUPS
    labels[~np.isin(classes.frequencies, list(groups))[labels]] = -1
    if shots := cfg.DATASETS.TRAIN_SHOTS:
        labels[~few_shot(labels, shots, np.random.default_rng(cfg.SEED))] = -1
    if not (labels >= 0).any():
        within = f" in DATASETS.TRAIN_GROUPS {groups}" if len(groups) < 3 else ""
        raise UserError(f"DATASETS.TRAIN has no objects{within}: {some(cfg.DATASETS.TRAIN)}.")
    skip_empty, rgb = cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS, cfg.INPUT.FORMAT == "RGB"
    return Scenes(datasets, labels, skip_empty=skip_empty, rgb=rgb)
