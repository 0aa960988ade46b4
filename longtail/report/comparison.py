"""Differences between runs, with intervals from a paired bootstrap over the test images."""

import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from longtail.errors import UserError
from longtail.evaluation.outcomes import resampled_ap
from longtail.evaluation.scoring import KIND_NAMES
from longtail.report.saved_run import Analysis
from longtail.structures.classes import FREQUENCY_GROUPS

RESAMPLES = 200


class Difference(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0


def compare(analyses: Mapping[str, Analysis]) -> Iterator[tuple[str, str, list[Difference | None]]]:
    """For each later run and kind: its AP, APr, APc and APf less the first run's."""
    (first, base), *others = analyses.items()
    for name, other in others:
        columns = ("image_ids", "category", "boxes")
        if not all(
            np.array_equal(getattr(base.store, c), getattr(other.store, c)) for c in columns
        ):
            raise UserError(f"{first} and {name} were tested on different annotations.")
    masks = [np.ones(len(base.groups), bool), *(base.groups == key for key in FREQUENCY_GROUPS)]
    for kind, title in KIND_NAMES.items():
        if all(kind in analysis.outcomes for analysis in analyses.values()):
            before = resampled_ap(base.outcomes[kind], RESAMPLES)
            for name, other in others:
                gains = 100 * (resampled_ap(other.outcomes[kind], RESAMPLES) - before)
                yield title, name, [_difference(gains[:, mask]) for mask in masks]


def _difference(gains: np.ndarray) -> Difference | None:
    """A class that a resample has no objects of is left out of that resample's mean."""
    if np.isnan(gains[0]).all():
        return None
    with warnings.catch_warnings(action="ignore"):
        means = np.nanmean(gains, 1)
    return Difference(means[0], *np.nanpercentile(means[1:], [2.5, 97.5]))
