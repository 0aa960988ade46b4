"""The sizes that a config leaves to the data, by setting them to auto."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from longtail.data.datasets import Dataset, trainable

logger = logging.getLogger(__name__)

_KEYS = ("MAX_SIZE_TRAIN", "MAX_SIZE_TEST", "OBJECT_CENTRIC_SIZE")
_TOKEN = 14  # pixels
_GOOD, _NEEDED = 28, 20  # pixels, that three objects in four should measure
_MOST_ENLARGED, _SHORTEST = 1.5, 16 * _TOKEN
# The tokens of an image. A CPU goes beyond the usual number only for very small objects.
_FEWEST_ON_CPU, _USUAL_ON_CPU, _MOST_ON_CPU, _MOST_ON_GPU = 768, 1200, 2400, 4096
_ALL_IMAGES_ON_CPU = 1_700_000


def adopt_sizes(cfg: CfgNode, config: Mapping[str, Any]) -> None:
    """Takes them from the config that a checkpoint was trained with."""
    for key in _KEYS:
        if cfg.INPUT[key] == "auto":
            cfg.INPUT[key] = config["INPUT"].get(key, 0)


def fit_sizes(cfg: CfgNode, datasets: Sequence[Dataset], on_gpu: bool) -> None:
    own = cfg.INPUT
    if all(own[key] != "auto" for key in _KEYS):
        return
    sizes = np.concatenate([dataset.sizes for dataset in datasets])
    scales = np.concatenate([_object_scales(dataset) for dataset in datasets])
    small, typical = np.quantile(scales, [0.25, 0.5]) if len(scales) else (1, 1)
    if own.MAX_SIZE_TRAIN == "auto":
        own.MAX_SIZE_TRAIN = _longest_side(sizes, small, on_gpu)
        logger.info(
            f"Images get a longest side of {own.MAX_SIZE_TRAIN} pixels (INPUT.MAX_SIZE_TRAIN), at "
            f"which a quarter of the objects are under {small * own.MAX_SIZE_TRAIN:.0f}."
        )
    if own.MAX_SIZE_TEST == "auto":
        own.MAX_SIZE_TEST = own.MAX_SIZE_TRAIN
    if own.OBJECT_CENTRIC_SIZE == "auto":  # so that the object is as large as a large one in scenes
        side = 3.3 * typical * own.MAX_SIZE_TRAIN
        own.OBJECT_CENTRIC_SIZE = _whole_tokens(np.clip(side, 6 * _TOKEN, _SHORTEST))


def _longest_side(sizes: np.ndarray, small: float, on_gpu: bool) -> int:
    def side_for(tokens: float) -> float:
        return _TOKEN * np.sqrt(tokens * np.median(sizes.max(1) / sizes.min(1)))

    affordable = side_for(_MOST_ON_GPU)
    if not on_gpu:
        most = side_for(np.clip(_ALL_IMAGES_ON_CPU / len(sizes), _FEWEST_ON_CPU, _MOST_ON_CPU))
        affordable = min(max(side_for(_USUAL_ON_CPU), _NEEDED / small), most)
    useful = min(_GOOD / small, _MOST_ENLARGED * np.median(sizes.max(1)))
    return _whole_tokens(max(min(useful, affordable), _SHORTEST))


def _object_scales(dataset: Dataset) -> np.ndarray:
    """Each object's √area, as a share of its image's longest side."""
    store, keep = dataset.store, trainable(dataset.store)
    return np.sqrt(store.boxes[keep, 2:].prod(1)) / dataset.sizes.max(1)[store.object_images[keep]]


def _whole_tokens(side: float) -> int:
    return round(side / _TOKEN) * _TOKEN
