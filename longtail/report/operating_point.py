"""How a run does at the score thresholds that `predict` and `Detector` use."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longtail.evaluation.errors import confusions
from longtail.evaluation.thresholds import DEFAULT_THRESHOLD, Counts, Matches
from longtail.report.saved_run import Analysis, SavedRun
from longtail.structures.classes import FREQUENCY_GROUPS

MAX_PAIRS = 10


class ConfusedPair(NamedTuple):
    true_class: str
    predicted_class: str
    objects: int
    share: float  # of the true class's objects, in percent


@dataclass(frozen=True)
class OperatingPoint:
    origin: str
    """A sentence on where the thresholds come from."""
    by_class: Counts  # in the order of the test set's categories
    by_group: dict[str, Counts]
    pairs: list[ConfusedPair]

    @staticmethod
    def of(run: SavedRun, analysis: Analysis) -> "OperatingPoint":
        names = [category.name for category in analysis.store.categories]
        thresholds = np.array([run.thresholds.get(name, DEFAULT_THRESHOLD) for name in names])
        counts = Matches.of_task(analysis.detections, analysis.outcomes["bbox"]).at(thresholds)
        by_group = {"all": counts.total()}
        for key, title in FREQUENCY_GROUPS.items():
            if (own := counts.total(analysis.groups == key)).objects:
                by_group[title] = own
        confused = confusions(analysis.store, analysis.results, thresholds).most_common(MAX_PAIRS)
        pairs = [
            ConfusedPair(names[true], names[predicted], count, 100 * count / counts.objects[true])
            for (true, predicted), count in confused
        ]
        return OperatingPoint(_origin(run), counts, by_group, pairs)


def _origin(run: SavedRun) -> str:
    if not run.thresholds:
        return f"This model has no thresholds of its own, so every class's is {DEFAULT_THRESHOLD}."
    low, high = min(run.thresholds.values()), max(run.thresholds.values())
    values = f"are all {low:.2f}" if low == high else f"range from {low:.2f} to {high:.2f}"
    if run.is_trained:
        source = "They were chosen on these same images, so expect a little less on new ones."
    else:
        source = "They are the checkpoint's own, chosen on the validation set of its run."
    return f"The classes' thresholds {values}. {source}"
