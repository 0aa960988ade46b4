"""Batches for training and for inference, made in worker processes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from longtail.data.mapper import shrunk
from longtail.data.stream import Stream
from longtail.data.workers import WorkerDied, load_ahead
from longtail.structures.batch import Batch, Sample, collate

__all__ = ["InferenceBatches", "StepData", "TrainingBatches", "WorkerDied", "load_ahead"]


class StepData(NamedTuple):
    parts: list[Batch]  # this process's share of the step, in pieces that fit its memory
    broken: dict[str, str]  # why each picture that was skipped was skipped


class TrainingBatches:
    """One process's part of each step's batch, by step. Nothing else decides what is in it."""

    def __init__(
        self,
        streams: Sequence[Stream],
        size_divisibility: int,
        rank: int,
        world: int,
        parts: int,
        by_stream: bool = False,
    ) -> None:
        """Each step comes in `parts`, or with `by_stream` in that many for each stream."""
        self.streams, self.size_divisibility = streams, size_divisibility
        self.num_images = sum(len(stream.source) for stream in streams)
        self._mixed = len(streams) > 1 and not by_stream
        pools = [[(stream, slot) for slot in range(stream.batch_size)] for stream in streams]
        if not by_stream:
            pools = [[slot for pool in pools for slot in pool]]
        self._parts = [pool[rank::world][part::parts] for pool in pools for part in range(parts)]

    def __call__(self, step: int) -> StepData:
        broken: dict[str, str] = {}
        parts = [
            [stream.sample(step * stream.batch_size + slot, broken) for stream, slot in part]
            for part in self._parts
        ]
        if self._mixed:  # mosaics then cost the scenes no padding
            room = self.streams[0].canvas(step)
            parts = [[shrunk(one, room) if one.is_pseudo else one for one in p] for p in parts]
        return StepData([collate(part, self.size_divisibility) for part in parts], broken)


class InferenceBatches:
    """Samples in batches that pad to one shape, so that no result depends on its batch."""

    def __init__(
        self, load: Callable[[int], Sample], sizes: np.ndarray, size_divisibility: int, most: int
    ) -> None:
        """`sizes` are those of the samples that `load` will give."""
        self.load, self.size_divisibility = load, size_divisibility
        shapes = np.unique(-(-sizes // size_divisibility), axis=0, return_inverse=True)[1]
        order = np.argsort(shapes, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(shapes[order])) + 1)
        self.groups = [
            group[start : start + most].tolist()
            for group in groups
            for start in range(0, len(group), most)
        ]

    def __call__(self, group: int) -> tuple[list[int], Batch]:
        images = self.groups[group]
        return images, collate([self.load(image) for image in images], self.size_divisibility)
