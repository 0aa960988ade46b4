"""Average precision of a results file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from longtail.console import table
from longtail.data.store import Store
from longtail.errors import UserError
from longtail.evaluation.matching import Task, build_task, precision, tasks_in_pieces
from longtail.evaluation.protocol import Protocol
from longtail.evaluation.variants import boundary_precision, pooled_precision
from longtail.structures.classes import FREQUENCY_GROUPS, Classes, frequency_group
from longtail.structures.predictions import Predictions

Metrics = dict[str, float | None]
"""In percent, and None where there are no objects. A class's AP is under "AP-<name>"."""
Scores = dict[str, Metrics]
"""Under "bbox" and "segm"."""

HEADLINE = ("AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf")
KIND_NAMES = {"bbox": "box", "segm": "mask"}


@dataclass(frozen=True)
class Scorer:
    store: Store
    protocol: Protocol
    trained_on: Classes | None = None
    extras: Sequence[str] = ()
    """Some of "fixed", "pool" and "boundary"."""
    count_bins: Sequence[int] = ()
    """Edges between bins of training instances. The bins are scored as AP1, AP2 and so on."""

    def __call__(
        self,
        results: Predictions,
        uncapped: Predictions | None = None,
        with_masks: bool | None = None,
    ) -> Scores:
        """Scores the boxes, and the masks if both sides have them.

        AP-fixed and AP-pool use `uncapped` if it is given. `with_masks` says whether the detector
        makes masks, which an empty file does not show.
        """
        if with_masks is None:
            with_masks = results.masks is not None or not len(results)
        kinds = ["bbox", "segm"] if with_masks and self.store.has_masks else ["bbox"]
        rows, scores = self.protocol.select(self.store, results), {}
        for kind in kinds:
            pieces = partial(
                tasks_in_pieces, self.store, results, rows, kind, self.protocol.federated
            )
            scores[kind] = self._standard(_joined(precision, pieces()))
            if kind == "segm" and "boundary" in self.extras:
                scores[kind] |= self._by_group(_joined(boundary_precision, pieces()), "_boundary")
            if {"fixed", "pool"} & set(self.extras):
                scores[kind] |= self._uncapped(results if uncapped is None else uncapped, kind)
        return scores

    @property
    def groups(self) -> np.ndarray:
        """Each category's frequency group: the file's own, or else that of its training images.

        It is "" for a class that is known to have no training object, or of which nothing is known.
        """
        if (counts := self._image_counts) is None:
            return np.array([category.frequency or "" for category in self.store.categories])
        pairs = zip(self.store.categories, counts, strict=True)
        return np.array([(c.frequency or frequency_group(n)) if n else "" for c, n in pairs])

    @property
    def untrained(self) -> list[str]:
        """The classes that have test objects, and are known to have no training object."""
        if (counts := self._image_counts) is None:
            return []
        return [self.store.categories[n].name for n in self._tested if not counts[n]]

    @property
    def _tested(self) -> np.ndarray:
        return np.unique(self.store.category[~self.store.crowd])

    @property
    def _image_counts(self) -> list[int] | None:
        """Each category's number of training images, if the training data is known."""
        if not (self.trained_on and self.trained_on.num_images):
            return None
        counts = dict(zip(self.trained_on.names, self.trained_on.image_counts, strict=True))
        return [counts.get(category.name, 0) for category in self.store.categories]

    def _standard(self, by_size: np.ndarray) -> Metrics:
        ap, categories = by_size[..., 0], self.store.categories
        metrics = self._by_group(by_size, "")
        metrics |= {f"AP{50 + 5 * step}": percent(row) for step, row in enumerate(ap)}
        metrics |= {f"AP{name}": percent(by_size[..., n]) for n, name in enumerate("sml", 1)}
        if self.count_bins:
            if not (self.trained_on and self.trained_on.num_images):
                raise UserError("AP by count bins needs the training annotations.")
            counts = dict(zip(self.trained_on.names, self.trained_on.instance_counts, strict=True))
            bins = np.digitize([counts.get(c.name, 0) for c in categories], self.count_bins)
            metrics |= {
                f"AP{n + 1}": percent(ap[:, bins == n]) for n in range(len(self.count_bins) + 1)
            }
        if untrained := self.untrained:
            metrics["untrained_classes"] = 100 * len(untrained) / len(self._tested)
        return metrics | {f"AP-{c.name}": percent(ap[:, n]) for n, c in enumerate(categories)}

    def _by_group(self, by_size: np.ndarray, suffix: str) -> Metrics:
        ap, groups = by_size[..., 0], self.groups
        by_group = {
            f"AP{name}{suffix}": percent(ap[:, groups == name]) for name in FREQUENCY_GROUPS
        }
        return {f"AP{suffix}": percent(ap)} | by_group

    def _uncapped(self, results: Predictions, kind: str) -> Metrics:
        rows = self.protocol.select_by_class(self.store, results)
        inputs = (self.store, results, rows, kind, self.protocol.federated)
        metrics: Metrics = {}
        if "fixed" in self.extras:
            metrics |= self._by_group(_joined(precision, tasks_in_pieces(*inputs)), "_fixed")
            if kind == "segm" and "boundary" in self.extras:
                ap = _joined(boundary_precision, tasks_in_pieces(*inputs))
                metrics |= self._by_group(ap, "_boundary_fixed")
        if "pool" in self.extras:
            task = build_task(*inputs)
            everything = pooled_precision(task, np.zeros(task.num_categories, int))
            metrics["AP_pool"] = percent(everything[..., 0])
            names, pools = np.unique(self.groups, return_inverse=True)
            curves = pooled_precision(task, pools)[..., 0]
            metrics |= {f"AP{g}_pool": percent(curves[..., names == g]) for g in FREQUENCY_GROUPS}
        return metrics


def _joined(measure: Callable[[Task], np.ndarray], pieces: Iterable[Task]) -> np.ndarray:
    """AP [IoU thresholds, categories, sizes]."""
    return np.concatenate([curves.mean(1) for curves in map(measure, pieces)], axis=1)


def percent(values: np.ndarray) -> float | None:
    """The mean of the values that are not NaN."""
    values = values[~np.isnan(values)]
    return float(100 * values.mean()) if values.size else None


def format_scores(by_row: Mapping[str, Scores], first_column: str = "") -> str:
    """A table of the headline figures, boxes first, and one of any extra metrics."""
    rows = [
        (KIND_NAMES[kind], name, scores[kind])
        for kind in KIND_NAMES
        for name, scores in by_row.items()
        if kind in scores
    ]
    keys = list(dict.fromkeys(key for *_, metrics in rows for key in metrics))
    bins = [key for key in keys if len(key) == 3 and key[2].isdecimal()]
    tables = [[*HEADLINE, *bins]]
    tables += [
        [f"AP{g}{key[2:]}" for g in ("", *FREQUENCY_GROUPS)] for key in keys if key[2:3] == "_"
    ]
    return "\n\n".join(
        table(
            ["", first_column, *columns],
            [[kind, name, *map(own.get, columns)] for kind, name, own in rows if columns[0] in own],
            labels=2,
        )
        for columns in tables
    )
