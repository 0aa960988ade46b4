"""Showing a model labelled images once each, unaugmented, for it to fit what takes no gradient."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.acceleration.device import autocast, choose_precision
from longtail.console import Progress
from longtail.data.datasets import ImageFiles
from longtail.data.images import BrokenImage, fit
from longtail.data.loader import InferenceBatches, load_ahead
from longtail.data.mapper import Mapper
from longtail.data.sources import Scenes
from longtail.inference.batched import evaluating, images_per_batch
from longtail.modeling import DetectionModel
from longtail.structures.batch import Batch, Sample

NumberedBatches = Iterator[tuple[list[int], Batch]]


@contextmanager
def studying(model: DetectionModel, cfg: CfgNode) -> Iterator[None]:
    with evaluating(model), autocast(model.device, choose_precision(cfg, model.device)):
        yield


def scene_batches(
    model: DetectionModel, cfg: CfgNode, scenes: Scenes, chosen: np.ndarray, exhaustive: bool
) -> NumberedBatches:
    """Of the `chosen` scenes at their size in training. `exhaustive` ones have every label."""
    resize = partial(
        fit, short_side=max(cfg.INPUT.MIN_SIZE_TRAIN), longest=cfg.INPUT.MAX_SIZE_TRAIN
    )
    sizes = resize(scenes.sizes(chosen))

    def load(number: int) -> Sample:
        try:
            sample = scenes.open(chosen[number], resize).sample(with_masks=False)
        except BrokenImage:  # which training names, and skips too
            return Sample(np.zeros((*sizes[number], 3), np.uint8), localizes=False)
        return sample._replace(localizes=exhaustive)

    return _batches(model, cfg, "annotated images", load, sizes)


def object_centric_batches(
    model: DetectionModel, cfg: CfgNode, files: ImageFiles, labels: np.ndarray
) -> NumberedBatches:
    """Each has one object, whose box is the whole image."""
    side = cfg.INPUT.OBJECT_CENTRIC_SIZE
    mapper = Mapper(side, cfg.INPUT.FORMAT == "RGB")

    def load(number: int) -> Sample:
        image = mapper.plain(files, side, number).image
        box = np.array([[0, 0, image.shape[1], image.shape[0]]])
        return Sample(image, box, labels[number, None], is_pseudo=True, localizes=False)

    return _batches(model, cfg, "object-centric images", load, fit(files.sizes, side, side))


def _batches(
    model: DetectionModel, cfg: CfgNode, what: str, load: Callable[[int], Sample], sizes: np.ndarray
) -> NumberedBatches:
    """This process's share, in a fixed random order."""
    batches = InferenceBatches(
        load, sizes, model.size_divisibility, images_per_batch(cfg, model.device)
    )
    order = np.random.default_rng(0).permutation(len(batches.groups))
    mine = order[comm.get_rank() :: comm.get_world_size()].tolist()
    progress = Progress(f"Studying the {what}", sum(len(batches.groups[n]) for n in mine))
    with closing(load_ahead(batches, mine, cfg.DATALOADER.NUM_WORKERS, model.device)) as loader:
        for numbers, batch in loader:
            yield numbers, batch.to(model.device)
            progress.advance(len(numbers))
