"""Running a model over many pictures, with the host's work beside the device's."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.acceleration.device import autocast, choose_ops, choose_precision
from longtail.console import Progress
from longtail.data.datasets import ImageFiles
from longtail.data.images import fit
from longtail.data.loader import InferenceBatches, load_ahead
from longtail.data.mapper import Mapper
from longtail.evaluation.found import Found, to_original
from longtail.modeling import LongTailRCNN
from longtail.structures.batch import Sample

T = TypeVar("T")


def inference_mapper(cfg: CfgNode) -> Mapper:
    return Mapper(cfg.INPUT.MAX_SIZE_TEST, cfg.INPUT.FORMAT == "RGB")


def detect_all(
    model: LongTailRCNN,
    cfg: CfgNode,
    pictures: ImageFiles,
    *,
    load: Callable[[int], Sample] | None = None,
    floors: Callable[[list[int]], np.ndarray] | None = None,
    masks: bool = True,
    is_chunk: bool = False,
) -> Iterator[Found]:
    """This process's share of the detections, in batches in no set order.

    Args:
        load: makes a picture's sample, if it needs more than the pixels.
        floors: gives the least score of each class in some pictures, in place of the cap.
        is_chunk: the pictures are this process's piece of a larger job, which shows the progress.
    """
    device, side, mapper = model.device, cfg.INPUT.MIN_SIZE_TEST, inference_mapper(cfg)
    # A CPU is fastest on batches that fit its caches.
    usual = 8 if device.type == "cuda" else int(np.clip(2**19 // (side or 800) ** 2, 1, 16))
    batches = InferenceBatches(
        load or partial(mapper.plain, pictures, side),
        fit(pictures.sizes, side, mapper.longest_side),
        model.backbone.size_divisibility,
        cfg.TEST.IMS_PER_BATCH or (1 if floors else usual),
    )
    mine = range(len(batches.groups))
    mine = mine if is_chunk else mine[comm.get_rank() :: comm.get_world_size()]
    progress = Progress(f"Detecting in {pictures.name}", sum(len(batches.groups[n]) for n in mine))
    precision, was_training = choose_precision(cfg, device), model.training
    model.eval()
    # There are many shapes and few batches of each, so cuDNN's search would not pay.
    searched, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    with closing(load_ahead(batches, mine, cfg.DATALOADER.NUM_WORKERS, device)) as loader:
        for images, batch in loader:
            batch = batch.to(device)
            least = torch.from_numpy(floors(images)).to(device) if floors else None
            with autocast(device, precision), choose_ops(cfg):
                found = model.detect(batch, least, masks)
            yield to_original(found, batch, images, pictures.sizes)
            progress.advance(0 if is_chunk else len(images))
    model.train(was_training)
    torch.backends.cudnn.benchmark = searched


def consume_beside(items: Iterable[T], consume: Callable[[T], object]) -> None:
    """Consumes each item, in order, on another thread while the next is being made."""
    with ThreadPoolExecutor(1) as thread:
        pending = None
        for item in items:
            if pending:
                pending.result()
            pending = thread.submit(consume, item)
        if pending:
            pending.result()
