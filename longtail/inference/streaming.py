"""Running a model over a stream of images in bounded memory, decoding each image once."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode

from longtail.data.images import BrokenImage, ImageFile, Size, SkippedImages, fit, resize
from longtail.inference.batched import detect_batch, evaluating, images_per_batch
from longtail.inference.postprocess import to_original
from longtail.modeling import DetectionModel
from longtail.structures.batch import Batch, Sample, collate, round_up
from longtail.structures.detections import Detections
from longtail.structures.predictions import Predictions

_MAX_WAITING_BYTES = 2**29


class Loaded(NamedTuple):
    """An image that is ready for the model."""

    number: int  # its place among the inputs, or in its video
    size: Size  # of the original
    pixels: np.ndarray  # resized, and in the model's channel order
    canvas: np.ndarray | None = None  # BGR, to draw on

    @staticmethod
    def of(cfg: CfgNode, number: int, bgr: np.ndarray, size: Size | None = None) -> "Loaded":
        """`size` is the original's, if `bgr` was decoded smaller."""
        size = size or (bgr.shape[0], bgr.shape[1])
        pixels = resize(bgr, input_size(cfg, size))
        return Loaded(number, size, pixels[..., ::-1] if cfg.INPUT.FORMAT == "RGB" else pixels)

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + (0 if self.canvas is None else self.canvas.nbytes)


class Detected(NamedTuple):
    """A batch of images, and their detections on the device."""

    images: list[Loaded]
    batch: Batch
    found: Detections

    def predictions(self, sizes: Sequence[Size] = ()) -> list[Predictions]:
        """Each image's, in its original's pixels or scaled to `sizes`."""
        rows = list(range(len(self.images)))
        sizes = sizes or [image.size for image in self.images]
        every = to_original(self.found, self.batch, rows, np.array(sizes))
        return [every[every.image == row] for row in rows]

    def above(self, thresholds: np.ndarray) -> "Detected":
        """With only the detections that reach their class's threshold."""
        found = self.found
        passes = found.scores >= found.scores.new_tensor(thresholds)[found.classes]
        return self._replace(found=found._replace(valid=found.valid & passes))


def input_size(cfg: CfgNode, size: Size) -> Size:
    height, width = fit(np.array(size), cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST).tolist()
    return height, width


def load_files(
    cfg: CfgNode,
    paths: Iterable[str | bytes | os.PathLike[str]],
    make_canvas: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Iterator[Loaded]:
    """Decodes the files in order, on threads. Those that cannot be read are named in the log."""

    def load(number: int, path: str) -> Loaded:
        file = ImageFile.open(path)
        bgr = file.decode(input_size(cfg, file.size))
        image = Loaded.of(cfg, number, bgr, file.size)
        return image._replace(canvas=make_canvas(bgr)) if make_canvas else image

    threads, skipped = max(cfg.DATALOADER.NUM_WORKERS, 1), SkippedImages()
    pending: deque[Future[Loaded]] = deque()

    def take_until(left: int) -> Iterator[Loaded]:
        while len(pending) > left:
            try:
                yield pending.popleft().result()
            except BrokenImage as error:
                skipped.report({error.path: error.reason})

    with ThreadPoolExecutor(threads) as pool:
        for number, path in enumerate(paths):
            pending.append(pool.submit(load, number, os.fsdecode(path)))
            yield from take_until(4 * threads)
        yield from take_until(0)


def detect_stream(
    model: DetectionModel,
    cfg: CfgNode,
    images: Iterable[Loaded],
    masks: bool = True,
    min_score: float = 0.0,
) -> Iterator[Detected]:
    """Detects in batches. Images of one size keep their order; those of different sizes may not."""
    multiple, device = model.size_divisibility, model.device
    for group in _group_by_shape(images, multiple, images_per_batch(cfg, device)):
        batch = collate([Sample(image.pixels) for image in group], multiple).to(device)
        with evaluating(model):
            found = detect_batch(model, cfg, batch, masks=masks, min_score=min_score)
        yield Detected(group, batch, found)


def _group_by_shape(
    images: Iterable[Loaded], multiple: int, batch_size: int
) -> Iterator[list[Loaded]]:
    """Batches whose images pad to the same shape, so that no result depends on its batch."""
    waiting: dict[tuple[int, ...], list[Loaded]] = {}
    for image in images:
        shape = tuple(round_up(side, multiple) for side in image.pixels.shape[:2])
        waiting.setdefault(shape, []).append(image)
        if len(waiting[shape]) == batch_size:
            yield waiting.pop(shape)
        if sum(one.nbytes for group in waiting.values() for one in group) > _MAX_WAITING_BYTES:
            yield waiting.pop(max(waiting, key=lambda key: len(waiting[key])))
    yield from waiting.values()
