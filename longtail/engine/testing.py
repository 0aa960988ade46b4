"""Evaluating a model on the test sets, in every process."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.checkpoint.run_folder import prediction_files
from longtail.data.datasets import Dataset, object_labels
from longtail.evaluation.found import as_records
from longtail.evaluation.protocol import ClassFloors, Protocol
from longtail.evaluation.results import encode_shard, join_shards, read_results
from longtail.evaluation.scoring import Scorer, Scores, format_scores
from longtail.inference.batched import consume_beside, detect_all, inference_mapper
from longtail.modeling import LongTailRCNN
from longtail.structures.classes import Classes
from longtail.structures.predictions import Predictions

logger = logging.getLogger(__name__)


def evaluate(
    model: LongTailRCNN, cfg: CfgNode, datasets: Sequence[Dataset], classes: Classes, folder: Path
) -> dict[str, Scores]:
    """Saves predictions in `folder`, and then scores them. Only the first process gets scores."""
    results, test = {}, cfg.TEST
    for dataset, path in zip(datasets, prediction_files(folder, cfg.DATASETS.TEST), strict=True):
        store, paths, load = dataset.store, [path], None
        protocol = Protocol.allowing(store, test.DETECTIONS_PER_IMAGE)
        if test.ORACLE_CLASSES:
            labels, side = object_labels([dataset], classes.names), cfg.INPUT.MIN_SIZE_TEST
            load = partial(inference_mapper(cfg).scene, dataset, labels, side)
        detect = partial(detect_all, model, cfg, dataset, load=load)
        save_predictions(detect(), dataset, classes, path)
        if {"fixed", "pool"} & set(test.METRICS):
            paths.append(path.with_stem(f"{path.stem}_uncapped"))
            save_predictions(
                _uncapped(detect, dataset, classes, protocol), dataset, classes, paths[1]
            )
        if comm.is_main_process():
            scorer = Scorer(store, protocol, classes, test.METRICS, test.COUNT_BINS)
            capped, *uncapped = (read_results(file, store) for file in paths)
            scores = scorer(capped, next(iter(uncapped), None), cfg.MODEL.MASK_ON)
            oracle = ", with the true classes given" * test.ORACLE_CLASSES
            logger.info(f"{dataset.name}, {protocol}{oracle}\n{format_scores({'': scores})}")
            results[dataset.name] = scores
    comm.synchronize()
    return results


def save_predictions(
    found: Iterable[Predictions], dataset: Dataset, classes: Classes, path: Path
) -> None:
    """Each process streams its share to a shard, and the first joins them."""
    store = dataset.store
    own_ids = {category.name: category.id for category in store.categories}
    ids = (
        [store.image_id(image) for image in range(len(store))],
        list(map(own_ids.get, classes.names)),
    )
    shards = [path.with_name(f".{path.name}.{rank}") for rank in range(comm.get_world_size())]
    path.parent.mkdir(parents=True, exist_ok=True)
    with shards[comm.get_rank()].open("wb") as file:
        consume_beside(found, lambda one: file.write(encode_shard(as_records(one, *ids))))
    comm.synchronize()
    if comm.is_main_process():
        join_shards(shards, path)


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
