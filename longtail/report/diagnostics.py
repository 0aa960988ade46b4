"""The charts of one run, each with a title and a line on how to read it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from longtail.evaluation.errors import Verdict
from longtail.evaluation.outcomes import RECALLS
from longtail.report import charts
from longtail.report.saved_run import Analysis, SavedRun
from longtail.structures.classes import FREQUENCY_GROUPS

_POINTS = 60  # of a training curve


class Chart(NamedTuple):
    title: str
    note: str
    svg: bytes


def ap_by_stage(run: SavedRun) -> Chart:
    by_stage = {name: next(iter(own.values()))["bbox"] for name, own in run.results.items()}
    series = {
        title: np.array([metrics[f"AP{group}"] for metrics in by_stage.values()], float)
        for group, title in {"": "all", **FREQUENCY_GROUPS}.items()
    }
    series = {title: values for title, values in series.items() if not np.isnan(values).all()}
    return Chart("Box AP by stage", "", charts.bars(list(by_stage), series, "AP"))


def box_losses(run: SavedRun, loss: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each group's mean loss of a positive box, in windows of steps that stay within a stage."""
    stages, series = run.training_records(), {}
    window = max(sum(len(records) for *_, records in stages) // _POINTS, 1)
    for title in FREQUENCY_GROUPS.values():
        points = []
        for _, before, records in stages:
            keys = ("iteration", f"{loss}/{title}", f"{loss}_boxes/{title}")
            rows = np.array(
                [[record[key] for key in keys] for record in records if keys[1] in record]
            )
            for part in np.array_split(rows, max(len(rows) // window, 1)) if len(rows) else ():
                points.append(
                    (before + part[:, 0].mean() + 1, np.average(part[:, 1], weights=part[:, 2]))
                )
        if points:
            series[title] = (np.array(points)[:, 0], np.array(points)[:, 1])
    return series


def regression_bias(run: SavedRun, analysis: Analysis | None) -> Iterator[Chart]:
    marks = {name: before for name, before, _ in run.training_records()[1:]}
    notes = {
        "box_reg": (
            "Box head's regression loss",
            "A rare line above the others is the regression bias.",
        ),
        "rpn_loc": (
            "RPN's regression loss",
            "The RPN has one regressor for all classes, for comparison.",
        ),
    }
    for loss, (title, note) in notes.items():
        if series := box_losses(run, loss):
            yield Chart(title, note, charts.lines(series, "step", "loss of a positive box", marks))
    if analysis and run.classes.num_images:
        yield _scale_shift(run, analysis)
    if analysis:
        yield _ap_by_iou(analysis)


def _scale_shift(run: SavedRun, analysis: Analysis) -> Chart:
    tested, train = analysis.counted, run.classes
    scales = dict(zip(tested.names, tested.mean_scales, strict=True))
    after, before = (
        np.array([scales.get(name, 0) for name in train.names]),
        np.array(train.mean_scales),
    )
    series = {}
    for group, title in FREQUENCY_GROUPS.items():
        rows = (after > 0) & (before > 0) & (np.array(train.frequencies) == group)
        if rows.any():
            series[title] = (np.array(train.instance_counts)[rows], (after - before)[rows])
    note = "One dot a class. Far from 0, its regressor learned on objects of another size."
    svg = charts.scatter(series, "training instances", "test − training mean size, pixels")
    return Chart("Shift in box scale", note, svg)


def _present_groups(analysis: Analysis) -> dict[str, np.ndarray]:
    """Each frequency group that has objects, or else all classes as one, as a mask."""
    has_objects = (
        np.bincount(analysis.outcomes["bbox"].object_category, minlength=len(analysis.groups)) > 0
    )
    groups = {
        title: has_objects & (analysis.groups == key) for key, title in FREQUENCY_GROUPS.items()
    }
    return {title: mask for title, mask in groups.items() if mask.any()} or {"all": has_objects}


def _ap_by_iou(analysis: Analysis) -> Chart:
    outcomes = analysis.outcomes["bbox"]
    ap, ious = (
        100 * outcomes.by_threshold(np.ones(outcomes.num_images, int)),
        np.linspace(0.5, 0.95, 10),
    )
    series = {
        title: (ious, ap[:, mask].mean(1)) for title, mask in _present_groups(analysis).items()
    }
    note = "A line that falls sooner than the others belongs to looser boxes."
    return Chart("Box AP by IoU threshold", note, charts.lines(series, "IoU threshold", "AP"))


def verdict_shares(analysis: Analysis, of_objects: bool) -> dict[str, np.ndarray]:
    """For each group, the percentage of its objects or confident detections with each verdict."""
    errors = analysis.errors
    verdicts = errors.objects if of_objects else errors.detections
    category = (
        analysis.store.category if of_objects else analysis.detections.category[errors.confident]
    )
    counts = {
        title: np.bincount(verdicts[mask[category] & (verdicts >= 0)], minlength=len(Verdict))
        for title, mask in _present_groups(analysis).items()
    }
    return {title: 100 * own / max(own.sum(), 1) for title, own in counts.items()}


def errors(analysis: Analysis) -> Iterator[Chart]:
    parts = {
        "objects": ("What became of each object", (Verdict.DUPLICATE, Verdict.BACKGROUND)),
        "confident detections": ("What each confident detection was", (Verdict.MISSED,)),
    }
    for what, (title, impossible) in parts.items():
        by_group = verdict_shares(analysis, what == "objects")
        series = {
            str(v): [own[v] for own in by_group.values()] for v in Verdict if v not in impossible
        }
        yield Chart(title, "", charts.shares(list(by_group), series, f"% of {what}"))
    groups = _present_groups(analysis)
    for step, iou in ((0, 0.5), (5, 0.75)):
        curves = analysis.outcomes["bbox"].precision(step)
        lines = {title: (RECALLS, curves[mask].mean(0)) for title, mask in groups.items()}
        svg = charts.lines(lines, "recall", "precision")
        yield Chart(
            f"Precision and recall at an IoU of {iou}", "The mean of each group's classes.", svg
        )
