"""What a run left in its folder, and the analyses made of it."""

import json
import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from longtail.checkpoint import run_folder
from longtail.checkpoint.digests import digest_of_test_annotations
from longtail.checkpoint.provenance import Evaluation, Provenance
from longtail.config import Stage, from_dict, stages_of
from longtail.data.datasets import count_classes, open_annotations
from longtail.data.object_centric import ObjectCentric, find_object_centric
from longtail.data.store import Store
from longtail.engine.run_data import uses_object_centric
from longtail.errors import UserError
from longtail.evaluation.errors import Errors, classify_errors
from longtail.evaluation.matching import build_task
from longtail.evaluation.outcomes import Outcomes
from longtail.evaluation.protocol import Protocol
from longtail.evaluation.results import read_results
from longtail.evaluation.scoring import Scorer, Scores
from longtail.structures.classes import Classes
from longtail.structures.predictions import Predictions


class SavedRun:
    def __init__(self, folder: Path) -> None:
        description = run_folder.Description.read(folder)
        self.folder, self.name = folder.resolve(), folder.resolve().name
        self.classes, self._start = description.classes, Path(description.working_directory)
        cfg = from_dict(description.config)
        self._first_folder = os.path.abspath(self._start / os.path.expanduser(cfg.OUTPUT_DIR))
        self.stages = stages_of(cfg) if description.trained else [Stage("evaluation", cfg)]
        self._homes = {
            name: self.folder / (name if description.trained else "") for name, _ in self.stages
        }
        self.is_trained, self.seed = description.trained, cfg.SEED
        saved = {name: Evaluation.read(home) for name, home in self._homes.items()}
        self._evaluations = {name: own for name, own in saved.items() if own}
        self.results = {name: own.results for name, own in self._evaluations.items() if own.results}
        """By stage and test set, for the stages that have scores."""

    @property
    def last(self) -> Stage | None:
        """The last stage that has scores."""
        return next((stage for stage in self.stages[::-1] if stage.name in self.results), None)

    @property
    def final(self) -> Evaluation:
        """The evaluation of `last`, or else of any stage, on test sets with no annotations."""
        if self.last:
            return self._evaluations[self.last.name]
        return next(reversed(self._evaluations.values()), Evaluation({}, {}))

    @property
    def checkpoints(self) -> dict[str, Evaluation]:
        """The evaluation of each stage's final weights, and of its best if they are others."""
        found = {}
        for name in self.results:
            found[name] = self._evaluations[name]
            best = Evaluation.read(self._homes[name] / "best") if self.is_trained else None
            if best and best.results != found[name].results:
                found[f"{name}, best checkpoint"] = best
        return found

    @property
    def test_set(self) -> str:
        """The first that has scores. The properties below describe the final evaluation on it."""
        return next(iter(self.final.results), "")

    @property
    def scores(self) -> Scores:
        return self.final.results.get(self.test_set, {})

    @property
    def record(self) -> Provenance | None:
        """Runs of the first release have none."""
        return self.final.provenance.get(self.test_set)

    @property
    def notes(self) -> list[str]:
        return self.record.notes if self.record else []

    @property
    def thresholds(self) -> dict[str, float]:
        return self.final.thresholds or {}

    def training_records(self) -> list[tuple[str, int, list[dict[str, float]]]]:
        """Each stage that has begun: its name, the steps before it, and its metrics.json."""
        records, before = [], 0
        for name, cfg in self.stages:
            path = self._homes[name] / "metrics.json"
            if not path.exists():
                break
            lines = path.read_text().splitlines(keepends=True)
            records.append((name, before, [json.loads(x) for x in lines if x.endswith("\n")]))
            before += cfg.SOLVER.MAX_ITER
        return records

    @contextmanager
    def where_it_ran(self) -> Iterator[None]:
        """So that the config's relative paths mean what they did, if that folder is still there."""
        with chdir(self._start if self._start.is_dir() else Path.cwd()):
            yield

    def analyse(self, with_masks: bool) -> "Analysis":
        """Of the last stage on its first test set. Needs the annotations and the predictions."""
        if not self.last:
            raise UserError(f"No stage of {self.folder} has been evaluated.")
        name, cfg = self.last
        datasets = list(self.final.provenance or self.final.results)
        with self.where_it_ran():
            store, root = open_annotations(
                self._after_moving(self.test_set), cfg.DATASETS.IMAGE_ROOT
            )
            root = root.resolve()
        if self.record and self.record.annotations_digest != digest_of_test_annotations(store):
            raise UserError(f"{self.test_set} has changed since these scores were made.")
        files = run_folder.prediction_files(self._homes[name], datasets)
        results = read_results(files[datasets.index(self.test_set)], store)
        protocol = Protocol.allowing(store, cfg.TEST.DETECTIONS_PER_IMAGE)
        rows = protocol.select(store, results)
        task = build_task(store, results, rows, "bbox", protocol.federated)
        outcomes = {"bbox": Outcomes.of(task)}
        if with_masks and "segm" in self.scores:
            outcomes["segm"] = Outcomes.of(
                build_task(store, results, rows, "segm", protocol.federated)
            )
        errors = classify_errors(store, results, task, outcomes["bbox"])
        groups = Scorer(store, protocol, self.classes).groups
        return Analysis(store, root, protocol, groups, results, task.detections, outcomes, errors)

    def _after_moving(self, dataset: str) -> str:
        """A validation split that the run made is in its folder, and moves with it."""
        path = Path(os.path.abspath(self._start / dataset))
        is_split = path.name.startswith(run_folder.SPLIT) and str(path.parent) == self._first_folder
        return str(self.folder / path.name) if is_split and self.is_trained else dataset

    @property
    def mosaic_stage(self) -> Stage | None:
        return next((stage for stage in self.stages if stage.cfg.INPUT.MOSAIC.SHARE), None)

    def object_centric(self) -> ObjectCentric | None:
        """Those that a stage made mosaics of, or showed one by one."""
        users = (cfg for _, cfg in self.stages if uses_object_centric(cfg))
        if not ((cfg := next(users, None)) and (data := cfg.DATASETS).OBJECT_CENTRIC):
            return None
        roots, exclude = data.OBJECT_CENTRIC, data.OBJECT_CENTRIC_EXCLUDE
        return find_object_centric(roots, self.classes.categories, exclude)


@dataclass(frozen=True)
class Analysis:
    store: Store
    image_root: Path
    protocol: Protocol
    groups: np.ndarray
    results: Predictions
    detections: Predictions
    """Those of `results` that the protocol scores."""
    outcomes: dict[str, Outcomes]
    errors: Errors

    @property
    def counted(self) -> Classes:
        """The test set's own class statistics."""
        return count_classes([self.store])
