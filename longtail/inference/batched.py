"""Running a model over many images, with the host's work beside the device's."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import Tensor

from longtail import ops
from longtail.acceleration.device import Deferred, autocast, choose_precision
from longtail.acceleration.kernel_check import kernel_fault
from longtail.acceleration.layers import KERNELS, Layers, choose_layers
from longtail.console import Progress
from longtail.data.datasets import ImageFiles
from longtail.data.images import fit
from longtail.data.loader import InferenceBatches, load_ahead
from longtail.data.mapper import Mapper
from longtail.inference.postprocess import to_original
from longtail.modeling import DetectionModel
from longtail.structures.batch import Batch, Sample
from longtail.structures.detections import Detections
from longtail.structures.predictions import Predictions

T = TypeVar("T")

_checked_layers: WeakKeyDictionary[DetectionModel, Layers] = WeakKeyDictionary()


def inference_mapper(cfg: CfgNode) -> Mapper:
    return Mapper(cfg.INPUT.MAX_SIZE_TEST, cfg.INPUT.FORMAT == "RGB")


def images_per_batch(cfg: CfgNode, device: torch.device) -> int:
    """A CPU is fastest on batches that fit its caches."""
    side = min(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST) or 800
    fitting = int(np.clip(2**19 // side**2, 1, 16))
    return cfg.TEST.IMS_PER_BATCH or (8 if device.type == "cuda" else fitting)


def detect_batch(
    model: DetectionModel,
    cfg: CfgNode,
    batch: Batch,
    floors: Tensor | None = None,
    masks: bool = True,
    min_score: float = 0.0,
) -> Detections:
    """`model.detect` on the fast path, which is checked on the model's first batch."""
    layers = checked_layers(model, cfg, batch)
    precision = choose_precision(cfg, model.device)
    with autocast(model.device, precision), ops.use_kernels(layers.kernels):
        return model.detect(batch, floors, masks, min_score)


def checked_layers(model: DetectionModel, cfg: CfgNode, batch: Batch) -> Layers:
    """Inference uses the kernels alone."""
    if model not in _checked_layers:
        layers = Layers(kernels=choose_layers(cfg, model, steps_left=0).kernels)
        if layers.kernels:
            with autocast(model.device, choose_precision(cfg, model.device)):
                layers.drop(KERNELS, kernel_fault(model.detect, batch))
        _checked_layers[model] = layers
    return _checked_layers[model]


def detect_all(
    model: DetectionModel,
    cfg: CfgNode,
    files: ImageFiles,
    *,
    load: Callable[[int], Sample] | None = None,
    floors: Callable[[list[int]], np.ndarray] | None = None,
    masks: bool = True,
) -> Iterator[Predictions]:
    """This process's share of the detections, in batches in no set order.

    Args:
        load: makes an image's sample, if it needs more than the pixels.
        floors: gives per-class score thresholds for some images, instead of a maximum number of
            detections.
    """
    device, side, mapper = model.device, cfg.INPUT.MIN_SIZE_TEST, inference_mapper(cfg)
    batches = InferenceBatches(
        load or partial(mapper.plain, files, side),
        fit(files.sizes, side, mapper.longest_side),
        model.size_divisibility,
        (cfg.TEST.IMS_PER_BATCH or 1) if floors else images_per_batch(cfg, device),
    )
    mine = range(comm.get_rank(), len(batches.groups), comm.get_world_size())
    progress = Progress(f"Detecting in {files.name}", sum(len(batches.groups[n]) for n in mine))
    loader = load_ahead(batches, mine, cfg.DATALOADER.NUM_WORKERS, device)
    with evaluating(model), closing(loader):
        if comm.get_world_size() > 1 and batches.groups:
            checked_layers(model, cfg, batches(0)[1].to(device)).agree()
        # A GPU is given the next batch before the host reads this one, and so never waits.
        deferred, unread = Deferred(device), deque[Callable[[], Predictions]]()
        for images, batch in loader:
            batch, thresholds = batch.to(device), None
            if floors:
                thresholds = torch.from_numpy(floors(images)).to(device)
            detections = detect_batch(model, cfg, batch, thresholds, masks)
            unread.append(deferred(partial(to_original, detections, batch, images, files.sizes)))
            if len(unread) > deferred.lag:
                yield unread.popleft()()
            progress.advance(len(images))
        yield from (read() for read in unread)


@contextmanager
def evaluating(model: DetectionModel) -> Iterator[None]:
    was_training, searched = model.training, torch.backends.cudnn.benchmark
    model.eval()
    # There are many shapes and few batches of each, so cuDNN's search would not pay.
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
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
