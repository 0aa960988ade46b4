"""One row a class, for the page and as CSV."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from longtail.data.object_centric import ObjectCentric
from longtail.evaluation.scoring import KIND_NAMES
from longtail.report.operating_point import OperatingPoint
from longtail.report.saved_run import Analysis, SavedRun
from longtail.report.spreadsheet import Cell, as_csv
from longtail.structures.classes import FREQUENCY_GROUPS


class ClassTable(NamedTuple):
    columns: dict[str, list[Cell]]

    @staticmethod
    def of(
        run: SavedRun,
        analysis: Analysis | None,
        point: OperatingPoint | None,
        object_centric: ObjectCentric | None,
    ) -> "ClassTable":
        classes, names = run.classes, run.classes.names
        titles = ["group", "training images", "training objects", "object-centric images"]
        titles += ["test objects", "box AP", "mask AP", "threshold", "precision", "recall", "F1"]
        by_name: dict[str, dict[str, Cell]] = {title: {} for title in titles}

        def fill(title: str, keys: Iterable[str], values: Iterable[Any]) -> None:
            by_name[title].update(zip(keys, values, strict=True))

        if classes.num_images:
            counted = zip(classes.frequencies, classes.image_counts, strict=True)
            fill("group", names, (FREQUENCY_GROUPS[key] if n else None for key, n in counted))
            fill("training images", names, classes.image_counts)
            fill("training objects", names, classes.instance_counts)
        if object_centric:
            counts = np.bincount(object_centric.labels, minlength=len(classes))
            fill("object-centric images", names, counts.tolist())
        for kind, metrics in run.scores.items():
            fill(f"{KIND_NAMES[kind]} AP", names, (metrics.get(f"AP-{name}") for name in names))
        fill("threshold", run.thresholds, run.thresholds.values())
        if analysis and point:
            tested, own = analysis.counted, point.by_class
            fill("group", tested.names, map(FREQUENCY_GROUPS.get, analysis.groups.tolist()))
            fill("test objects", tested.names, tested.instance_counts)
            for title, values in (
                ("precision", own.precision),
                ("recall", own.recall),
                ("F1", own.f1),
            ):
                fill(title, tested.names, (None if np.isnan(v) else 100 * v for v in values))
        columns = {title: [cells.get(name) for name in names] for title, cells in by_name.items()}
        return ClassTable({"class": [*names], **columns})

    @property
    def shown(self) -> "ClassTable":
        """Without the columns that have nothing in them."""
        return ClassTable({k: v for k, v in self.columns.items() if any(c is not None for c in v)})

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*self.columns.values(), strict=True))


def classes_as_csv(tables: Mapping[str, ClassTable], notes: Mapping[str, str]) -> bytes:
    """Both are by run. `notes` has what must be read with a run's figures."""
    header = ["run", *next(iter(tables.values())).columns, "notes"]
    rows = ([run, *row, notes[run]] for run, table in tables.items() for row in table.rows)
    return as_csv([header, *rows])
