"""Saving a model's detections in a test set, from every process."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.data.datasets import Dataset, object_labels
from longtail.evaluation.protocol import ClassFloors, Protocol
from longtail.evaluation.results import encode_shard, join_shards
from longtail.files import draft_of
from longtail.inference.batched import consume_beside, detect_all, inference_mapper
from longtail.modeling import DetectionModel
from longtail.outputs import Outputs
from longtail.structures.classes import Classes
from longtail.structures.predictions import Predictions


def predict_test_set(
    model: DetectionModel,
    cfg: CfgNode,
    dataset: Dataset,
    classes: Classes,
    outputs: Outputs,
    path: Path,
) -> list[Path]:
    """Returns `path`, and the file of uncapped detections too if a metric needs one."""
    load = None
    if cfg.TEST.ORACLE_CLASSES:
        labels, side = object_labels([dataset], classes.names), cfg.INPUT.MIN_SIZE_TEST
        load = partial(inference_mapper(cfg).scene, dataset, labels, side)
    detect = partial(detect_all, model, cfg, dataset, load=load)
    save_predictions(detect(), dataset, classes, outputs, path)
    if not {"fixed", "pool"} & set(cfg.TEST.METRICS):
        return [path]
    uncapped = _uncapped(detect, dataset, classes, Protocol.of(dataset.store))
    save_predictions(uncapped, dataset, classes, outputs, uncapped_file(path))
    return [path, uncapped_file(path)]


def uncapped_file(predictions: Path) -> Path:
    return predictions.with_stem(f"{predictions.stem}_uncapped")


def save_predictions(
    found: Iterable[Predictions], dataset: Dataset, classes: Classes, outputs: Outputs, path: Path
) -> None:
    """Each process streams its share to a shard, and the first joins them."""
    store = dataset.store
    own_ids = {category.name: category.id for category in store.categories}
    ids = (
        [store.image_id(image) for image in range(len(store))],
        list(map(own_ids.get, classes.names)),
    )
    shards = [path.with_name(f".longtail-shard-{rank}") for rank in range(comm.get_world_size())]
    path.parent.mkdir(parents=True, exist_ok=True)
    with shards[comm.get_rank()].open("wb") as file:
        consume_beside(found, lambda one: file.write(encode_shard(one, *ids)))
    comm.synchronize()
    if comm.is_main_process():
        with draft_of(path) as draft:
            join_shards(shards, draft)
            outputs.move_in(draft, path)


def _uncapped(
    detect: Callable[..., Iterable[Predictions]],
    dataset: Dataset,
    classes: Classes,
    protocol: Protocol,
) -> Iterable[Predictions]:
    """Each class's best detections in the whole set, however many that makes in one image.

    A first pass, with no masks, finds the score that each class's last one has. The second keeps
    those that reach it, in the images where the class was looked for: no others change a score.
    """
    best = ClassFloors(len(classes))
    for found in detect(floors=lambda images: np.tile(best.floors, (len(images), 1)), masks=False):
        best.add(found.category, found.scores)
    everyones = ClassFloors(len(classes))
    for scores in comm.all_gather(best.scores()):
        everyones.merge(scores)
    least, labels = everyones.floors, dataset.labels(classes.names)

    def floors(images: list[int]) -> np.ndarray:
        rows = np.full((len(images), len(classes)), np.inf, np.float32)
        for row, image in zip(rows, images, strict=True):
            checked = labels[protocol.checked_in(dataset.store, image)]
            row[checked[checked >= 0]] = least[checked[checked >= 0]]
        return rows

    return detect(floors=floors)
