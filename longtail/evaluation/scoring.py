"""Average precision of a results file."""

from collections.abc import Mapping

import numpy as np

from longtail.classes import FREQUENCY_GROUPS, Classes
from longtail.console import table
from longtail.data.store import Store
from longtail.errors import UserError
from longtail.evaluation.matching import build_task, precision
from longtail.evaluation.protocol import Protocol
from longtail.evaluation.results import Results

Metrics = dict[str, float | None]
"""In percent, and None where there are no objects. A class's AP is under "AP-<name>"."""
Scores = dict[str, Metrics]
"""Under "bbox" and "segm"."""

HEADLINE = ("AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf")
KIND_NAMES = {"bbox": "box", "segm": "mask"}


def score(
    store: Store,
    results: Results,
    protocol: Protocol,
    trained_on: Classes | None = None,
    with_masks: bool | None = None,
) -> Scores:
    """Scores the boxes, and the masks if both sides have them.

    `with_masks` says whether the detector makes masks, which an empty file does not show.
    """
    if with_masks is None:
        with_masks = results.has_masks or not len(results)
    kinds = ["bbox"] * results.has_boxes + ["segm"] * (with_masks and store.has_masks)
    if not kinds:
        raise UserError(f"{results.source} has no boxes, and there are no masks to compare.")
    rows, groups = protocol.select(store, results), frequencies(store, trained_on)
    scores = {}
    for kind in kinds:
        task = build_task(store, results, rows, kind, protocol.federated)
        scores[kind] = _summarize(store, precision(task).mean(1), groups)
    return scores


def frequencies(store: Store, trained_on: Classes | None) -> np.ndarray:
    """Each category's group: the file's own, or else that of its training images, or else ""."""
    counted = trained_on and trained_on.num_images
    groups = dict(zip(trained_on.names, trained_on.frequencies, strict=True)) if trained_on else {}
    return np.array(
        [c.frequency or (groups.get(c.name, "r") if counted else "") for c in store.categories]
    )


def percent(values: np.ndarray) -> float | None:
    """The mean of the values that are not NaN."""
    values = values[~np.isnan(values)]
    return float(100 * values.mean()) if values.size else None


def _summarize(store: Store, ap: np.ndarray, groups: np.ndarray) -> Metrics:
    """From AP by IoU threshold, category and size."""
    overall = ap[..., 0]
    metrics = {"AP": percent(overall)}
    metrics |= {f"AP{50 + 5 * step}": percent(row) for step, row in enumerate(overall)}
    metrics |= {f"AP{name}": percent(ap[..., size]) for size, name in enumerate("sml", 1)}
    metrics |= {f"AP{group}": percent(overall[:, groups == group]) for group in FREQUENCY_GROUPS}
    return metrics | {
        f"AP-{c.name}": percent(overall[:, n]) for n, c in enumerate(store.categories)
    }


def format_scores(by_row: Mapping[str, Scores], first_column: str = "") -> str:
    """A table of the headline figures, boxes first."""
    rows = [
        [KIND_NAMES[kind], name, *(scores[kind][key] for key in HEADLINE)]
        for kind in KIND_NAMES
        for name, scores in by_row.items()
        if kind in scores
    ]
    return table(["", first_column, *HEADLINE], rows, labels=2)
