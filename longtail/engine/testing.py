"""Evaluating a model on the test sets, in every process."""

import logging
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.classes import Classes
from longtail.console import Progress
from longtail.data.datasets import Dataset
from longtail.data.loader import InferenceBatches, load_ahead
from longtail.data.mapper import Mapper
from longtail.engine.device import autocast, choose_precision
from longtail.evaluation.inference import Found, as_records, to_original
from longtail.evaluation.protocol import Protocol
from longtail.evaluation.results import encode_shard, join_shards, read_results
from longtail.evaluation.scoring import Scores, format_scores, score
from longtail.modeling import LongTailRCNN

logger = logging.getLogger(__name__)


def evaluate(
    model: LongTailRCNN, cfg: CfgNode, datasets: Sequence[Dataset], classes: Classes, folder: Path
) -> dict[str, Scores]:
    """Saves predictions in `folder`, and then scores them. Only the first process gets scores."""
    results = {}
    for dataset, path in zip(datasets, prediction_files(folder, cfg.DATASETS.TEST), strict=True):
        save_predictions(model, cfg, dataset, classes, path)
        if comm.is_main_process():
            protocol = protocol_for(cfg, dataset)
            found = read_results(path, dataset.store)
            scores = score(dataset.store, found, protocol, classes, cfg.MODEL.MASK_ON)
            logger.info(f"{dataset.name}, {protocol}\n{format_scores({'': scores})}")
            results[dataset.name] = scores
    comm.synchronize()
    return results


def protocol_for(cfg: CfgNode, dataset: Dataset) -> Protocol:
    """The dataset's protocol, with its cap raised if the model is asked for more detections."""
    standard = Protocol.of(dataset.store)
    return Protocol.of(dataset.store, max(standard.cap, cfg.TEST.DETECTIONS_PER_IMAGE))


def prediction_files(folder: Path, names: Sequence[str]) -> list[Path]:
    stems = [re.sub(r"[^\w.-]", "_", Path(name).name.removesuffix(".json")) for name in names]
    if len(set(stems)) < len(stems):
        stems = [f"{number}_{stem}" for number, stem in enumerate(stems, 1)]
    return [folder / f"predictions_{stem}.json" for stem in stems]


def save_predictions(
    model: LongTailRCNN, cfg: CfgNode, dataset: Dataset, classes: Classes, path: Path
) -> None:
    """Each process streams its share to a shard, and the first joins them."""
    store = dataset.store
    own_ids = {category.name: category.id for category in store.categories}
    category_ids = [own_ids.get(name) for name in classes.names]
    image_ids = [store.image_id(image) for image in range(len(store))]
    shards = [path.with_name(f".{path.name}.{rank}") for rank in range(comm.get_world_size())]
    path.parent.mkdir(parents=True, exist_ok=True)

    with shards[comm.get_rank()].open("wb") as file, ThreadPoolExecutor(1) as writer:

        def write(found: Found) -> None:
            file.write(encode_shard(as_records(found, image_ids, category_ids, dataset.sizes)))

        writing = writer.submit(bool)
        for found in detect_all(model, cfg, dataset.paths, dataset.sizes, dataset.name):
            writing.result()  # one batch is written while the next is computed
            writing = writer.submit(write, found)
        writing.result()
    comm.synchronize()
    if comm.is_main_process():
        join_shards(shards, path)


def detect_all(
    model: LongTailRCNN, cfg: CfgNode, paths: np.ndarray, sizes: np.ndarray, name: str
) -> Iterator[Found]:
    """This process's share of the pictures' detections, batch by batch in no set order."""
    device, side = model.device, cfg.INPUT.MIN_SIZE_TEST
    # A CPU is fastest on batches that fit its caches.
    usual = 8 if device.type == "cuda" else int(np.clip(2**19 // (side or 800) ** 2, 1, 16))
    batches = InferenceBatches(
        paths,
        sizes,
        Mapper(cfg.INPUT.MAX_SIZE_TEST, cfg.INPUT.FORMAT == "RGB"),
        side=side,
        size_divisibility=model.backbone.size_divisibility,
        batch_size=cfg.TEST.IMS_PER_BATCH or usual,
    )
    mine = range(comm.get_rank(), len(batches.groups), comm.get_world_size())
    progress = Progress(f"Detecting in {name}", sum(len(batches.groups[n]) for n in mine))
    precision, was_training = choose_precision(cfg, device), model.training
    model.eval()
    torch.backends.cudnn.benchmark = False  # there are many shapes, and few batches of each
    with closing(load_ahead(batches, mine, cfg.DATALOADER.NUM_WORKERS, device)) as loader:
        for images, batch in loader:
            batch = batch.to(device)
            with autocast(device, precision):
                found = model.detect(batch.images, batch.sizes)
            yield to_original(found, batch, images, sizes)
            progress.advance(len(images))
    model.train(was_training)
