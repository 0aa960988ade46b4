"""Batches for training and for inference, made in worker processes."""

import os
import signal
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader

from longtail.batch import Batch, Sample, collate
from longtail.data.images import Picture, fit
from longtail.data.mapper import Mapper
from longtail.data.stream import Stream
from longtail.errors import UserError

T = TypeVar("T")


class StepData(NamedTuple):
    parts: list[Batch]  # this process's share of the step, in pieces that fit its memory
    broken: dict[str, str]  # why each picture that was skipped was skipped


class TrainingBatches:
    """One process's part of each step's batch, by step. Nothing else decides what is in it."""

    def __init__(
        self, streams: Sequence[Stream], size_divisibility: int, rank: int, world: int, parts: int
    ) -> None:
        self.streams, self.size_divisibility = streams, size_divisibility
        self.num_pictures = sum(len(stream.source) for stream in streams)
        slots = [(stream, slot) for stream in streams for slot in range(stream.batch_size)]
        mine = slots[rank::world]
        self._parts = [mine[part::parts] for part in range(parts)]

    def __call__(self, step: int) -> StepData:
        broken: dict[str, str] = {}
        parts = [
            [stream.sample(step * stream.batch_size + slot, broken) for stream, slot in part]
            for part in self._parts
        ]
        return StepData([collate(part, self.size_divisibility) for part in parts], broken)


class InferenceBatches:
    """Pictures in batches that pad to one shape, so that no result depends on its batch."""

    def __init__(
        self,
        paths: np.ndarray,
        sizes: np.ndarray,
        mapper: Mapper,
        *,
        side: int,
        size_divisibility: int,
        batch_size: int,
    ) -> None:
        self.paths, self.sizes, self.mapper = paths, sizes, mapper
        self.size_divisibility = size_divisibility
        self._resized = fit(sizes, side, mapper.longest_side)
        shapes = np.unique(-(-self._resized // size_divisibility), axis=0, return_inverse=True)[1]
        order = np.argsort(shapes, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(shapes[order])) + 1)
        self.groups = [
            group[start : start + batch_size].tolist()
            for group in groups
            for start in range(0, len(group), batch_size)
        ]

    def __call__(self, group: int) -> tuple[list[int], Batch]:
        samples = []
        for image in self.groups[group]:
            picture = Picture.open(
                os.fsdecode(self.paths[image]), tuple(self.sizes[image].tolist())
            )
            pixels = picture.pixels(tuple(self._resized[image].tolist()))
            samples.append(Sample(self.mapper.colours(pixels)))
        return self.groups[group], collate(samples, self.size_divisibility)


def load_ahead(
    make: Callable[[int], T], indices: range, workers: int, device: torch.device
) -> Generator[T, None, None]:
    """`make(index)` for each index in order, prepared by up to `workers` processes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    loader: DataLoader[Any] = DataLoader(
        _Calls(make),
        batch_size=None,
        sampler=indices,
        collate_fn=_unchanged,
        num_workers=min(workers, cores or 1, len(indices)),
        pin_memory=device.type == "cuda",
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # or starting a loader would use up random numbers
    )
    for item in loader:
        if isinstance(item, UserError):
            raise item
        yield item


class _Calls(torch.utils.data.Dataset[Any]):
    """Returns a user's error instead of raising it, which would bury it in a traceback."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make = make

    def __getitem__(self, index: int) -> Any:
        try:
            return self.make(index)
        except UserError as error:
            return error


def _unchanged(item: T) -> T:
    return item


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
    # A terminal or a scheduler signals every process, and the trainer needs time to save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(60))
