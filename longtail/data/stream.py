"""An endless sequence of samples that is a pure function of a seed and a position."""

import random
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from longtail.data.images import BrokenImage
from longtail.data.sources import Source
from longtail.data.transforms import Pipeline
from longtail.errors import UserError
from longtail.structures.batch import Sample

_MAX_REPLACEMENTS = 20

Epochs = Callable[[int, np.random.Generator], np.ndarray]
"""Gives the entries of the epoch with that number, in any order."""


class Plan(NamedTuple):
    """The samples of one epoch, batch by batch."""

    entries: np.ndarray
    draws: list[np.ndarray]  # each transform's, with a row for each entry
    sizes: np.ndarray  # after the transforms


class Stream:
    def __init__(
        self,
        source: Source,
        epochs: Epochs,
        pipeline: Pipeline,
        *,
        seed: Sequence[int],
        batch_size: int = 1,
        group_by_shape: bool = False,
    ) -> None:
        self.source, self.epochs, self.pipeline = source, epochs, pipeline
        self.seed, self.batch_size, self.group_by_shape = seed, batch_size, group_by_shape
        self._epoch_starts = [0]
        self._latest: tuple[int, Plan] | None = None

    def sample(self, position: int, broken: dict[str, str]) -> Sample:
        """A broken image is replaced by a random other one, and entered in `broken`."""
        plan, row = self.locate(position)
        entry, draws = plan.entries[row], [drawn[row] for drawn in plan.draws]
        with _seeded(*self.seed, 1, position) as rng:
            for _ in range(_MAX_REPLACEMENTS):
                try:
                    return self.pipeline(partial(self.source.load, entry), draws, rng)
                except BrokenImage as error:
                    broken[error.path], failure = error.reason, error
                    entry = rng.choice(plan.entries)
        raise failure

    def canvas(self, step: int) -> np.ndarray:
        """The height and width that hold every sample of a step."""
        plan, first = self.locate(step * self.batch_size)
        return plan.sizes[first : first + self.batch_size].max(0)

    def locate(self, position: int) -> tuple[Plan, int]:
        """The plan of the epoch that a position is in, and its row there."""
        while self._epoch_starts[-1] <= position:
            epoch = len(self._epoch_starts) - 1
            with _seeded(*self.seed, 0, epoch) as rng:
                self._epoch_starts.append(self._epoch_starts[-1] + len(self._entries(epoch, rng)))
        epoch = bisect_right(self._epoch_starts, position) - 1
        if self._latest is None or self._latest[0] != epoch:
            with _seeded(*self.seed, 0, epoch) as rng:
                self._latest = epoch, self._plan(epoch, rng)
        return self._latest[1], position - self._epoch_starts[epoch]

    def _entries(self, epoch: int, rng: np.random.Generator) -> np.ndarray:
        """Shuffled, and filled up to whole batches by repeating the first few."""
        entries = np.asarray(self.epochs(epoch, rng))
        is_valid = entries.size and entries.dtype.kind in "iu"
        if not (is_valid and entries.min() >= 0 and entries.max() < len(self.source)):
            raise UserError(
                "DATALOADER.SAMPLER_TRAIN must give each epoch one or more integers from 0 to "
                f"{len(self.source) - 1}. For epoch {epoch} it gave {entries}."
            )
        length = -(-len(entries) // self.batch_size) * self.batch_size
        return entries[np.resize(rng.permutation(len(entries)), length)]

    def _plan(self, epoch: int, rng: np.random.Generator) -> Plan:
        entries = self._entries(epoch, rng)
        draws = self.pipeline.draw(len(entries), rng)
        sizes = self.pipeline.output_sizes(self.source.sizes(entries), draws)
        order = np.arange(len(entries))
        if self.group_by_shape:
            # Images that pad to the same shape share a batch, so that little of it is padding.
            shapes = -(-sizes // 32)
            order = np.lexsort((shapes.max(1), shapes.min(1), shapes[:, 0] > shapes[:, 1]))
            order = rng.permutation(order.reshape(-1, self.batch_size)).ravel()
        return Plan(entries[order], [drawn[order] for drawn in draws], sizes[order])


@contextmanager
def _seeded(*key: int) -> Iterator[np.random.Generator]:
    """A generator for `key`. Meanwhile the global generators follow from `key` too.

    detectron2's augmentations draw from numpy's, and other libraries' from Python's or torch's.
    """
    seed = int(np.random.SeedSequence(key, spawn_key=[0]).generate_state(1)[0])
    numpy_state, python_state = np.random.get_state(), random.getstate()
    torch_state = torch.get_rng_state()
    np.random.seed(seed)
    random.seed(seed + 1)  # all three are Mersenne Twisters, which equal seeds would correlate
    torch.default_generator.manual_seed(seed + 2)
    try:
        yield np.random.default_rng(key)
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        torch.set_rng_state(torch_state)
