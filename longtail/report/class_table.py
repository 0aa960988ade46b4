"""One row a class, for the page and as CSV."""

import csv
import io
from typing import NamedTuple

import numpy as np

from longtail.evaluation.scoring import KIND_NAMES
from longtail.mosaicos.object_centric import ObjectCentric
from longtail.report.saved_run import Analysis, SavedRun
from longtail.structures.classes import FREQUENCY_GROUPS

Cell = str | int | float | None


class ClassTable(NamedTuple):
    columns: dict[str, list[Cell]]

    @staticmethod
    def of(
        run: SavedRun, analysis: Analysis | None, pictures: ObjectCentric | None
    ) -> "ClassTable":
        classes = run.classes
        groups = (
            dict(zip(classes.names, classes.frequencies, strict=True)) if classes.num_images else {}
        )
        tested: dict[str, int] = {}
        if analysis:
            counted = analysis.counted
            groups |= zip(counted.names, analysis.groups.tolist(), strict=True)
            tested |= zip(counted.names, counted.instance_counts, strict=True)
        unknown: list[Cell] = [None] * len(classes)
        columns: dict[str, list[Cell]] = {
            "class": [*classes.names],
            "group": [FREQUENCY_GROUPS.get(groups.get(name, "")) for name in classes.names],
            "training images": [*classes.image_counts] if classes.num_images else unknown,
            "training objects": [*classes.instance_counts] if classes.num_images else unknown,
            "object-centric pictures": np.bincount(pictures.labels, minlength=len(classes)).tolist()
            if pictures
            else unknown,
            "test objects": [tested.get(name) for name in classes.names],
        }
        for kind, title in KIND_NAMES.items():
            columns[f"{title} AP"] = [
                run.scores.get(kind, {}).get(f"AP-{name}") for name in classes.names
            ]
        return ClassTable(columns)

    @property
    def shown(self) -> "ClassTable":
        """Without the columns that have nothing in them."""
        return ClassTable({k: v for k, v in self.columns.items() if any(c is not None for c in v)})

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*self.columns.values(), strict=True))


def as_csv(tables: dict[str, ClassTable]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["run", *next(iter(tables.values())).columns])
    writer.writerows(
        map(_for_a_spreadsheet, (run, *row)) for run, table in tables.items() for row in table.rows
    )
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def _for_a_spreadsheet(cell: Cell) -> Cell:
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + cell  # or it would be run as a formula
    return round(cell, 3) if isinstance(cell, float) else cell
