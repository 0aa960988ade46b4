"""CSV that a spreadsheet shows as it was written."""

import csv
import io
from collections.abc import Iterable, Sequence

Cell = str | int | float | None


def as_csv(rows: Iterable[Sequence[Cell]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_shown, row) for row in rows)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def _as_shown(cell: Cell) -> Cell:
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + cell  # or it would be run as a formula
    return round(cell, 4) if isinstance(cell, float) else cell
