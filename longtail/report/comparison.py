"""Differences between runs, with intervals from a paired bootstrap over the test images."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from longtail.data.store import Store
from longtail.errors import UserError
from longtail.evaluation.outcomes import resampled_ap
from longtail.evaluation.scoring import KIND_NAMES
from longtail.report.saved_run import Analysis, SavedRun
from longtail.structures.classes import FREQUENCY_GROUPS

RESAMPLES = 200


class Difference(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0


def check_comparable(runs: Sequence[SavedRun], analyses: Sequence[Analysis | None]) -> None:
    """Raises a UserError unless every run has scores, all on the same first test set."""
    for run, analysis in zip(runs, analyses, strict=True):
        if not run.last:
            raise UserError(f"No stage of {run.folder} has scores to compare.")
        if analysis and analyses[0]:
            is_same = _same_annotations(analysis.store, analyses[0].store)
        elif run.record and runs[0].record:
            is_same = run.record.annotations_digest == runs[0].record.annotations_digest
        else:
            is_same = run.test_set == runs[0].test_set
        if not is_same:
            raise UserError(f"{runs[0].name} and {run.name} were tested on different annotations.")


def _same_annotations(first: Store, second: Store) -> bool:
    columns = ("image_ids", "category", "boxes")
    return all(np.array_equal(getattr(first, name), getattr(second, name)) for name in columns)


def compare(
    groups: Mapping[str, Sequence[Analysis]],
) -> Iterator[tuple[str, str, list[Difference | None]]]:
    """For each kind and later group of seeds: its mean AP, APr, APc and APf less the first's."""
    (_, base), *others = groups.items()
    frequency = base[0].groups
    masks = [np.ones(len(frequency), bool), *(frequency == key for key in FREQUENCY_GROUPS)]
    for kind, title in KIND_NAMES.items():
        if others and all(kind in one.outcomes for own in groups.values() for one in own):
            before = _mean_resampled_ap(base, kind)
            for name, other in others:
                gains = 100 * (_mean_resampled_ap(other, kind) - before)
                yield title, name, [_difference(gains[:, mask]) for mask in masks]


def _mean_resampled_ap(seeds: Sequence[Analysis], kind: str) -> np.ndarray:
    return np.mean([resampled_ap(one.outcomes[kind], RESAMPLES) for one in seeds], 0)


def _difference(gains: np.ndarray) -> Difference | None:
    """A class that a resample has no objects of is left out of that resample's mean."""
    if np.isnan(gains[0]).all():
        return None
    with warnings.catch_warnings(action="ignore"):
        means = np.nanmean(gains, 1)
    return Difference(means[0], *np.nanpercentile(means[1:], [2.5, 97.5]))
