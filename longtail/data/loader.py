"""Batches for training and for inference, each a function of its number."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from longtail.data.mapper import as_size
from longtail.data.stream import Stream
from longtail.data.transforms import resized
from longtail.data.workers import WorkerDied, load_ahead
from longtail.structures.batch import Batch, Sample, collate

__all__ = ["InferenceBatches", "StepData", "TrainingBatches", "WorkerDied", "load_ahead"]


class StepData(NamedTuple):
    parts: list[Batch]  # this process's share of the step, in pieces that fit its memory
    broken: dict[str, str]  # the reason for each image that was skipped


class TrainingBatches:
    """One process's share of each step's batch, which depends only on the step's number."""

    def __init__(
        self,
        streams: Sequence[Stream],
        size_divisibility: int,
        rank: int,
        world: int,
        parts: int,
        by_stream: bool = False,
    ) -> None:
        """A step comes in `parts` batches or, with `by_stream`, that many for each stream."""
        self.streams, self.size_divisibility = streams, size_divisibility
        self.num_images = sum(len(stream.source) for stream in streams)
        self._by_stream = by_stream
        pools = [[(stream, slot) for slot in range(stream.batch_size)] for stream in streams]
        if not by_stream:
            pools = [[slot for pool in pools for slot in pool]]
        self._parts = [pool[rank::world][part::parts] for pool in pools for part in range(parts)]

    def __call__(self, step: int) -> StepData:
        broken: dict[str, str] = {}
        parts = [[self._sample(step, *place, broken) for place in part] for part in self._parts]
        return StepData([collate(part, self.size_divisibility) for part in parts], broken)

    def _sample(self, step: int, stream: Stream, slot: int, broken: dict[str, str]) -> Sample:
        sample = stream.sample(step * stream.batch_size + slot, broken)
        if self._by_stream or stream is self.streams[0]:
            return sample
        # Scaled down to fit the first stream's images, so that it adds no padding to them.
        size = np.array(sample.image.shape[:2])
        scale = (self.streams[0].canvas(step) / size).min(initial=1)
        return resized(sample, as_size((size * scale).clip(1)))


class InferenceBatches:
    """Samples in batches that pad to one shape, so that no result depends on its batch."""

    def __init__(
        self,
        load: Callable[[int], Sample],
        sizes: np.ndarray,
        size_divisibility: int,
        max_images: int,
    ) -> None:
        """`sizes` are those of the samples that `load` will give."""
        self.load, self.size_divisibility = load, size_divisibility
        shapes = np.unique(-(-sizes // size_divisibility), axis=0, return_inverse=True)[1]
        order = np.argsort(shapes, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(shapes[order])) + 1)
        self.groups = [
            group[start : start + max_images].tolist()
            for group in groups
            for start in range(0, len(group), max_images)
        ]

    def __call__(self, group: int) -> tuple[list[int], Batch]:
        images = self.groups[group]
        return images, collate([self.load(image) for image in images], self.size_divisibility)
