"""Saved scores, and the record beside them of what made them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from longtail.checkpoint.run_folder import PROVENANCE, RESULTS, read_results, write_json
from longtail.data.records import read_json
from longtail.evaluation.scoring import Scores, format_scores
from longtail.outputs import Outputs


class Provenance(Struct, kw_only=True):
    """What made the scores on one test set."""

    weights: str
    weights_digest: str
    annotations_digest: str
    images_digest: str
    settings: dict[str, Any]
    """The test settings, by dotted key."""
    protocol: str
    notes: list[str]
    """Sentences that must be read with the scores."""
    thresholds: dict[str, float] | None = None
    """Score thresholds by class name."""

    @property
    def test(self) -> tuple[Any, ...]:
        """Scores can be compared if this is equal."""
        return self.annotations_digest, self.images_digest, self.settings


def read_provenance(folder: Path) -> dict[str, Provenance]:
    """By test set. It is empty for results of the first release, which recorded none."""
    path = folder / PROVENANCE
    if not path.exists():
        return {}
    return read_json(path, dict[str, Provenance], "the provenance of a run's results")


@dataclass(frozen=True)
class Evaluation:
    """Both by test set. One with no annotations has no results."""

    results: dict[str, Scores]
    provenance: dict[str, Provenance]

    @staticmethod
    def read(folder: Path) -> "Evaluation | None":
        results = read_results(folder)
        return None if results is None else Evaluation(results, read_provenance(folder))

    def write(self, outputs: Outputs, folder: Path) -> None:
        """The results go last, so that a kill cannot leave them beside another's provenance."""
        outputs.remove(folder / RESULTS)
        write_json(outputs, folder / PROVENANCE, self.provenance)
        write_json(outputs, folder / RESULTS, self.results)

    @staticmethod
    def remove(outputs: Outputs, folder: Path) -> None:
        for name in (RESULTS, PROVENANCE):
            outputs.remove(folder / name)

    @property
    def box_ap(self) -> float | None:
        """On the first test set that has annotations."""
        return next((scores["bbox"]["AP"] for scores in self.results.values()), None)

    @property
    def thresholds(self) -> dict[str, float] | None:
        return next((own.thresholds for own in self.provenance.values() if own.thresholds), None)


def format_results(dataset: str, by_row: dict[str, Evaluation], first_column: str = "") -> str:
    """The scores on one test set, between their protocol and their notes."""
    records = [each.provenance[dataset] for each in by_row.values() if dataset in each.provenance]
    rows = {row: each.results[dataset] for row, each in by_row.items() if dataset in each.results}
    if not rows:
        return " ".join(records[-1].notes)
    notes = dict.fromkeys(f"Warning: {note}" for record in records for note in record.notes)
    protocols = " or ".join(dict.fromkeys(record.protocol for record in records))
    return "\n".join([f"{dataset}, {protocols}", format_scores(rows, first_column), *notes])
