"""CUDA graphs: capturing a function, and keeping its inputs at fixed addresses."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longtail import torch_private
from longtail.modeling.interface import Losses
from longtail.structures.batch import Batch, round_up

Capture = Callable[[Callable[[], Losses]], Callable[[], Losses]]
"""Captures a function without running it, and returns its replay."""

CANVAS_MULTIPLE = 64
MIN_OBJECTS, MIN_EDGES = 1024, 2**18  # so many that few batches need another graph


class Shape(NamedTuple):
    """What a batch is padded to. Each has a graph of its own."""

    images: int
    height: int
    width: int
    objects: int
    edges: int

    @classmethod
    def of(cls, batch: Batch) -> "Shape":
        count, height, width, _ = batch.images.shape
        return cls(
            count,
            round_up(height, CANVAS_MULTIPLE),
            round_up(width, CANVAS_MULTIPLE),
            max(_power_of_two(batch.boxes.shape[1]), MIN_OBJECTS),
            max(_power_of_two(len(batch.outlines.edges)), MIN_EDGES),
        )


class StaticBatches:
    """Copies batches into buffers that stay at one address, padded to their `Shape`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def __call__(self, batch: Batch) -> Batch:
        shape = Shape.of(batch)
        slots = (shape.images, shape.objects)
        padded = {"images": shape[:3], "boxes": slots, "classes": slots}
        fields: dict[str, Any] = {
            name: self._place(name, value, padded.get(name, ()))
            for name, value in batch._asdict().items()
            if isinstance(value, Tensor)
        }
        outlines = batch.outlines._replace(
            edges=self._place("edges", batch.outlines.edges, (shape.edges,)),
            spans=self._place("spans", batch.outlines.spans, slots),
        )
        return Batch(**fields, outlines=outlines)

    def _place(self, name: str, source: Tensor, leading: tuple[int, ...]) -> Tensor:
        """The padding keeps what earlier batches left there. Similar sizes share a buffer."""
        shape = (*leading, *source.shape[len(leading) :])
        key = name, _power_of_two(math.prod(shape))
        if key not in self._buffers:
            self._buffers[key] = torch.zeros(key[1], dtype=source.dtype, device=self.device)
        target = self._buffers[key][: math.prod(shape)].view(shape)
        target[tuple(map(slice, source.shape))] = source.to(self.device, non_blocking=True)
        return target


def _power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


class CudaCapture:
    """All graphs share one memory pool, since each is done before the next begins."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, function: Callable[[], Losses]) -> Callable[[], Losses]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        spare_state = generator.clone_state()
        try:
            # The loader's and NCCL's threads go on using CUDA meanwhile.
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                outputs = function()
        except Exception:
            # A broken capture leaves the generator and the allocator waiting for its end.
            generator.graphsafe_set_state(spare_state)
            torch_private.end_failed_capture(self._pool)
            raise

        def replay() -> Losses:
            graph.replay()
            return {name: value.clone() for name, value in outputs.items()}

        return replay
