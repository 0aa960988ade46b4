"""A few sentences on where a run loses its AP, and what addresses that."""

from collections.abc import Iterator
from itertools import pairwise

from longtail.evaluation.errors import Verdict
from longtail.report.diagnostics import verdict_shares
from longtail.report.saved_run import Analysis, SavedRun
from longtail.structures.classes import FREQUENCY_GROUPS

_NOTHING_LEARNED = 1.0  # AP50
_RCNNS = ("LongTailRCNN", "GeneralizedRCNN")
_DECOUPLED_REMEDIES = {
    Verdict.WRONG_CLASS: "Most is lost in classifying. Give `longtail add-classes` more photos.",
    Verdict.LOOSE_BOX: "Most is lost to loose boxes. Try more steps.",
    Verdict.MISSED: "Most is lost to objects with no confident box. Raise INPUT.MAX_SIZE_TRAIN.",
}


def findings(run: SavedRun, analysis: Analysis | None) -> Iterator[str]:
    if not run.last:
        notes = [note for record in run.final.provenance.values() for note in record.notes]
        yield from notes or ["No stage has been evaluated, so this page has only training records."]
        return
    box = run.scores["bbox"]
    if (box["AP50"] or 0) < _NOTHING_LEARNED:
        yield f"Box AP50 is {box['AP50'] or 0:.1f}: the model has learned next to nothing yet."
        return
    by_group = {
        title: ap for key, title in FREQUENCY_GROUPS.items() if (ap := box[f"AP{key}"]) is not None
    }
    worst = min(by_group, key=by_group.__getitem__, default="all")
    if len(by_group) > 1:
        best = max(by_group, key=by_group.__getitem__)
        yield (
            f"Box AP is {box['AP']:.1f}. It is lowest on {worst} classes, at {by_group[worst]:.1f} "
            f"against {by_group[best]:.1f} on {best} ones."
        )
    else:
        yield f"Box AP is {box['AP']:.1f}."
    yield from _change_by_stage(run)
    shares = verdict_shares(analysis, of_objects=True).get(worst) if analysis else None
    if shares is not None:
        kinds = (Verdict.WRONG_CLASS, Verdict.LOOSE_BOX, Verdict.MISSED)
        wrong, loose, missed = (shares[kind] for kind in kinds)
        yield (
            f"Of the objects of {worst} classes, {shares[Verdict.CORRECT]:.0f}% are found, "
            f"{wrong:.0f}% are taken for another class, {loose:.0f}% get a loose box and "
            f"{missed:.0f}% are missed."
        )
        if shares[Verdict.CORRECT] < 95:
            yield _remedy(run, max(kinds, key=shares.__getitem__))


def _change_by_stage(run: SavedRun) -> Iterator[str]:
    stages = [(name, next(iter(own.values()))["bbox"]) for name, own in run.results.items()]
    for (first, before), (last, after) in pairwise(stages[:: max(len(stages) - 1, 1)]):
        changes = [
            f"{title} by {after[key] - before[key]:+.1f}"  # type: ignore[operator]
            for key, title in (("AP", "box AP"), ("APr", "rare box AP"))
            if None not in (after[key], before[key])
        ]
        yield f"From the stage {first} to the stage {last}, training moved {' and '.join(changes)}."


def _remedy(run: SavedRun, verdict: Verdict) -> str:
    cfg = run.stages[-1].cfg
    if cfg.MODEL.META_ARCHITECTURE == "DecoupledDetector":
        return _DECOUPLED_REMEDIES[verdict]
    if cfg.MODEL.META_ARCHITECTURE not in _RCNNS:  # which the parts suit
        return f"The commonest error is: {verdict}."
    head = cfg.MODEL.ROI_BOX_HEAD
    if verdict == Verdict.WRONG_CLASS:
        if not cfg.INPUT.PASTE:
            return "Most is lost in classifying. Add parts/best to the config's _BASE_."
        if not run.mosaic_stage:
            return "Most is lost in classifying. Give DATASETS.OBJECT_CENTRIC some images."
        return "Most is lost in classifying. Try parts/dinov2_s, or more object-centric images."
    if verdict == Verdict.LOOSE_BOX:
        if not cfg.MODEL.REFINER.ENABLED:
            return "Most is lost to loose boxes. Add parts/refine to the config's _BASE_."
        sharing = head.SHARING
        if not (sharing.ALPHA or sharing.GROUP_BY or sharing.MERGE or head.CLS_AGNOSTIC_BBOX_REG):
            return "Most is lost to loose boxes. Add parts/cab to the config's _BASE_."
        return "Most is lost to loose boxes, with regressors already shared. Try parts/cascade."
    return "Most is lost to objects with no confident box. Try more steps, or larger images."
