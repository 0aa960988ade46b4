"""Replaying the forward and backward passes as CUDA graphs, one for each shape of batch."""

import math
from collections import Counter
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from longtail.ops import Outlines
from longtail.structures.batch import Batch, round_up

Losses = dict[str, Tensor]
Recorder = Callable[[Callable[[], Losses]], Callable[[], Losses] | None]
"""Records a function without running it, and returns its replay, or None if there is no room."""

CANVAS_MULTIPLE = 64
MIN_OBJECTS, MIN_EDGES = 1024, 2**18  # so many that few batches need another graph
WARM_UP_STEPS = 12  # DistributedDataParallel rearranges its buckets and times itself in the first
SIGHTINGS_BEFORE_RECORDING = 2
SIGHTINGS_BEFORE_RETRYING = 50
MAX_GRAPHS = 64


class StaticBatches:
    """Copies batches into buffers that stay at one address, padded to a few shapes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def __call__(self, batch: Batch) -> Batch:
        count, height, width, _ = batch.images.shape
        canvas = (count, round_up(height, CANVAS_MULTIPLE), round_up(width, CANVAS_MULTIPLE))
        slots = (count, max(_power_of_two(batch.boxes.shape[1]), MIN_OBJECTS))
        edges, spans, most_edges, most_polygons = batch.outlines
        return Batch(
            images=self._place("images", batch.images, canvas),
            sizes=self._place("sizes", batch.sizes),
            boxes=self._place("boxes", batch.boxes, slots),
            classes=self._place("classes", batch.classes, slots),
            counts=self._place("counts", batch.counts),
            is_mosaic=self._place("is_mosaic", batch.is_mosaic),
            outlines=Outlines(
                self._place("edges", edges, (max(_power_of_two(len(edges)), MIN_EDGES),)),
                self._place("spans", spans, slots),
                most_edges,
                most_polygons,
            ),
        )

    def _place(self, name: str, source: Tensor, leading: tuple[int, ...] = ()) -> Tensor:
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


class Replayer:
    """Runs a shape as usual until it has been seen a few times, and replays it from then on.

    `run` must add its gradients to tensors that already exist, and update any state in place.
    """

    def __init__(
        self, run: Callable[[Batch, bool], Losses], device: torch.device, record: Recorder
    ) -> None:
        self.run, self.record, self.static = run, record, StaticBatches(device)
        self.replays: dict[Hashable, Callable[[], Losses]] = {}
        self._sightings: Counter[Hashable] = Counter()
        self._steps = 0

    def __call__(self, batch: Batch, is_last: bool) -> Losses:
        batch = self.static(batch)
        key = batch.images.shape, batch.boxes.shape, batch.outlines.edges.shape, is_last
        is_ready = (
            self._steps >= WARM_UP_STEPS and self._sightings[key] >= SIGHTINGS_BEFORE_RECORDING
        )
        self._sightings[key] += 1
        self._steps += is_last
        if is_ready and key not in self.replays and len(self.replays) < MAX_GRAPHS:
            if replay := self.record(lambda: self.run(batch, is_last)):
                self.replays[key] = replay
            else:
                self._sightings[key] = -SIGHTINGS_BEFORE_RETRYING
        return self.replays[key]() if key in self.replays else self.run(batch, is_last)


class CudaRecorder:
    """All graphs share one memory pool, since each is done before the next begins."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, function: Callable[[], Losses]) -> Callable[[], Losses] | None:
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        # A shape with no graph cannot use the pool, and needs as much again.
        if free < 2.5 * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()):
            torch.cuda.reset_peak_memory_stats()  # the peak may have been only cuDNN's search
            return None
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # The loader's and NCCL's threads go on using CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            outputs = function()

        def replay() -> Losses:
            graph.replay()
            return {name: value.clone() for name, value in outputs.items()}

        return replay
