"""Tables of scores, with the mean and standard deviation over seeds."""

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from string import ascii_lowercase
from typing import NamedTuple

from longtail.checkpoint.provenance import Evaluation
from longtail.evaluation.scoring import HEADLINE, KIND_NAMES

_EXTRA_METRIC = re.compile(r"AP\d|AP[rcf]?_\w+")  # a bin of counts, AP_fixed and the like


class Figure(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation, or None of a single run."""

    @staticmethod
    def of(values: Sequence[float | None]) -> "Figure | None":
        known = [value for value in values if value is not None]
        if len(known) < len(values):
            return None
        return Figure(statistics.mean(known), statistics.stdev(known) if known[1:] else None)

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:.1f}"
        return f"{self.mean:.1f}{spread}"


class Row(NamedTuple):
    kind: str  # "box" or "mask"
    name: str
    seeds: int
    figures: list[Figure | None]
    marks: list[str]  # of the summary's notes that apply


@dataclass(frozen=True)
class Summary:
    """The scores on one test set."""

    dataset: str
    metrics: list[str]
    rows: list[Row]
    notes: dict[str, str]
    """Sentences that must be read with the figures, by the letter that marks their rows."""

    @property
    def has_repeats(self) -> bool:
        return any(row.seeds > 1 for row in self.rows)


def summarize(groups: Mapping[str, Sequence[Evaluation]]) -> Iterator[Summary]:
    """One table for each test set, with a row for each group of evaluations that has it.

    Every evaluation's first test set must be the same, under whatever name.
    """
    tables: dict[str, dict[str, list[tuple[Evaluation, str]]]] = {}
    for name, members in groups.items():
        for evaluation in members:
            for place, dataset in enumerate(evaluation.results):
                record = evaluation.provenance.get(dataset)
                identity = record.annotations_digest if record else dataset
                rows = tables.setdefault(identity if place else "", {})
                rows.setdefault(name, []).append((evaluation, dataset))
    return map(_summary, tables.values())


def _summary(groups: Mapping[str, Sequence[tuple[Evaluation, str]]]) -> Summary:
    scores = {name: [one.results[data] for one, data in own] for name, own in groups.items()}
    notes = {
        name: [n for one, data in own if data in one.provenance for n in one.provenance[data].notes]
        for name, own in groups.items()
    }
    letters = (letter * length for length in count(1) for letter in ascii_lowercase)
    marked = dict(zip(letters, dict.fromkeys(chain(*notes.values())), strict=False))
    known = {
        key: None
        for own in scores.values()
        for metrics in own[0].values()
        for key, value in metrics.items()
        if value is not None
    }
    keys = [*(key for key in HEADLINE if key in known), *filter(_EXTRA_METRIC.fullmatch, known)]
    rows = [
        Row(
            kind_name,
            name,
            len(own),
            [Figure.of([one[kind].get(key) for one in own]) for key in keys],
            [mark for mark, note in marked.items() if note in notes[name]],
        )
        for kind, kind_name in KIND_NAMES.items()
        for name, own in scores.items()
        if all(kind in one for one in own)
    ]
    _, dataset = next(iter(groups.values()))[0]
    return Summary(dataset, keys, rows, marked)
