"""An endless order of samples that is a pure function of a seed and a position."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from longtail.data.images import BrokenImage, fit
from longtail.data.mapper import Mapper
from longtail.data.sources import Source
from longtail.structures.batch import Sample

_MAX_REPLACEMENTS = 20


class Plan(NamedTuple):
    """The samples of one epoch, batch by batch."""

    entries: np.ndarray
    sides: np.ndarray
    flips: np.ndarray


class Stream:
    def __init__(
        self,
        source: Source,
        mapper: Mapper,
        *,
        seed: Sequence[int],
        batch_size: int,
        sides: Sequence[int],
        group_by_shape: bool,
    ) -> None:
        """`sides` are the lengths to draw each sample's short side from."""
        self.source, self.mapper, self.seed = source, mapper, seed
        self.batch_size, self.sides, self.group_by_shape = batch_size, sides, group_by_shape
        self._epoch_starts = [0]
        self._latest: tuple[int, Plan] | None = None

    def sample(self, position: int, broken: dict[str, str]) -> Sample:
        """A broken picture is replaced by a random other one, and entered in `broken`."""
        plan, row = self.locate(position)
        entry, rng = plan.entries[row], np.random.default_rng([*self.seed, 1, position])
        for _ in range(_MAX_REPLACEMENTS):
            try:
                sample = self.source.load(entry, plan.sides[row], rng)
            except BrokenImage as error:
                broken[error.path], failure = error.reason, error
                entry = rng.choice(plan.entries)
            else:
                return self.mapper.flip(sample) if plan.flips[row] else sample
        raise failure

    def canvas(self, step: int) -> np.ndarray:
        """The height and width that hold every sample of a step."""
        plan, first = self.locate(step * self.batch_size)
        rows = slice(first, first + self.batch_size)
        sizes = self.source.sizes(plan.entries[rows])
        return fit(sizes, plan.sides[rows], self.mapper.longest_side).max(0)

    def locate(self, position: int) -> tuple[Plan, int]:
        while self._epoch_starts[-1] <= position:
            entries, _ = self._entries(len(self._epoch_starts) - 1)
            self._epoch_starts.append(self._epoch_starts[-1] + len(entries))
        epoch = bisect_right(self._epoch_starts, position) - 1
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self._plan(epoch)
        return self._latest[1], position - self._epoch_starts[epoch]

    def _entries(self, epoch: int) -> tuple[np.ndarray, np.random.Generator]:
        """Shuffled, and filled up to whole batches with the first few again."""
        rng = np.random.default_rng([*self.seed, 0, epoch])
        entries = self.source.epoch(rng)
        length = -(-len(entries) // self.batch_size) * self.batch_size
        return entries[np.resize(rng.permutation(len(entries)), length)], rng

    def _plan(self, epoch: int) -> Plan:
        entries, rng = self._entries(epoch)
        sides = rng.choice(self.sides, len(entries))
        flips = rng.random(len(entries)) < 0.5
        order = np.arange(len(entries))
        if self.group_by_shape:
            # Images that pad to the same shape share a batch, so that little of it is padding.
            shapes = -(-fit(self.source.sizes(entries), sides, self.mapper.longest_side) // 32)
            order = np.lexsort((shapes.max(1), shapes.min(1), shapes[:, 0] > shapes[:, 1]))
            order = rng.permutation(order.reshape(-1, self.batch_size)).ravel()
        return Plan(entries[order], sides[order], flips[order])
