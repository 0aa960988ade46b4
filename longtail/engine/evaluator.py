"""Evaluating a model on a config's test sets, with a record of what made each score."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.checkpoint import digests, run_folder
from longtail.checkpoint.provenance import Evaluation, Provenance, format_results
from longtail.checkpoint.weight_files import Weights
from longtail.config import as_dict, flatten
from longtail.data.datasets import Dataset
from longtail.engine.testing import predict_test_set, uncapped_file
from longtail.evaluation.caveats import caveats
from longtail.evaluation.protocol import Protocol
from longtail.evaluation.results import read_results
from longtail.evaluation.scoring import Scorer
from longtail.evaluation.thresholds import choose_thresholds
from longtail.modeling import DetectionModel
from longtail.outputs import Outputs
from longtail.structures.classes import Classes

logger = logging.getLogger(__name__)

# Besides TEST.* and *_TEST, these change what given weights detect.
_SETTINGS = (
    "FAST_PATH",
    "MODEL.MASK_ON",
    "MODEL.PROPOSAL_GENERATOR.MIN_SIZE",
    "MODEL.RPN.NMS_THRESH",
    "SOLVER.AMP.ENABLED",
)
_NOT_SETTINGS = (
    "DATASETS.",
    "TEST.AUG.",
    "TEST.EVAL_PERIOD",
    "TEST.EXPECTED_RESULTS",
    "TEST.FIT_CAPS",
    "TEST.IMS_PER_BATCH",
    "TEST.KEYPOINT_OKS_SIGMAS",
    "TEST.PRECISE_BN.",
)


@dataclass(frozen=True)
class Evaluator:
    """Every process must make the same calls. Only the first gets scores, or writes."""

    cfg: CfgNode
    datasets: Sequence[Dataset]
    classes: Classes
    outputs: Outputs
    overlaps: Sequence[np.ndarray]
    """For each test set, which of its images are training images."""
    chooses_thresholds: bool = False
    """Whether to choose thresholds on the first annotated test set, or record the weights' own."""

    def files(self, folder: Path) -> list[Path]:
        """The predictions, and the other files that an evaluation in `folder` may write."""
        predictions = run_folder.prediction_files(folder, self.cfg.DATASETS.TEST)
        records = [folder / run_folder.RESULTS, folder / run_folder.PROVENANCE]
        return [*predictions, *map(uncapped_file, predictions), *records]

    def is_saved(self, weights: Weights | None, folder: Path) -> bool:
        """Whether `folder` has the results of this very test: of `weights`, or else of any."""
        matches = False
        if comm.is_main_process() and (saved := Evaluation.read(folder)):
            tests = [(name, record.test) for name, record in saved.provenance.items()]
            matches = tests == list(self._tests.items())
            if matches and weights:
                digest = digests.digest_of_weights(weights.state)
                matches = all(own.weights_digest == digest for own in saved.provenance.values())
        return comm.all_gather(matches)[0]

    def __call__(self, model: DetectionModel, weights: Weights, folder: Path) -> Evaluation:
        """Saves the predictions in `folder`, and then scores them. `model` holds `weights`."""
        evaluation = Evaluation({}, {})
        if comm.is_main_process():
            Evaluation.remove(self.outputs, folder)
            for outdated in folder.glob(run_folder.PREDICTIONS):
                self.outputs.remove(outdated)
        files = run_folder.prediction_files(folder, self.cfg.DATASETS.TEST)
        for number, (dataset, path) in enumerate(zip(self.datasets, files, strict=True)):
            paths = predict_test_set(model, self.cfg, dataset, self.classes, self.outputs, path)
            if comm.is_main_process():
                evaluation.provenance[dataset.name] = self._provenance(number, weights)
                self._score(number, paths, evaluation)
                logger.info(format_results(dataset.name, {"": evaluation}))
        comm.synchronize()
        return evaluation

    def notes(self, number: int) -> list[str]:
        """The caveats of one test set."""
        dataset = self.datasets[number]
        overlap = [os.fsdecode(os.path.basename(p)) for p in dataset.paths[self.overlaps[number]]]
        return list(caveats(dataset.store, self.cfg, overlap, self._scorer(number).untrained))

    def _scorer(self, number: int) -> Scorer:
        store, test = self.datasets[number].store, self.cfg.TEST
        protocol = Protocol.allowing(store, test.DETECTIONS_PER_IMAGE)
        return Scorer(store, protocol, self.classes, test.METRICS, test.COUNT_BINS)

    def _score(self, number: int, paths: list[Path], evaluation: Evaluation) -> None:
        """Adds one test set's results to `evaluation`, and completes its provenance."""
        name, scorer = self.datasets[number].name, self._scorer(number)
        record = evaluation.provenance[name]
        if not len(scorer.store.category):
            record.notes = [
                f"{name} has no annotations, so it has no scores. The detections to submit are in "
                f"{paths[0]}."
            ]
            return
        capped, *uncapped = (read_results(path, scorer.store) for path in paths)
        scores = scorer(capped, next(iter(uncapped), None), self.cfg.MODEL.MASK_ON)
        if self.overlaps[number].any():
            for metrics in scores.values():
                metrics["train_overlap"] = float(100 * self.overlaps[number].mean())
        if self.chooses_thresholds and not (evaluation.results or self.cfg.TEST.ORACLE_CLASSES):
            names = self.classes.names
            record.thresholds = choose_thresholds(scorer.store, capped, scorer.protocol, names)
        evaluation.results[name] = scores

    def _provenance(self, number: int, weights: Weights) -> Provenance:
        annotations, images, settings = self._tests[self.datasets[number].name]
        source, protocol = weights.source, str(self._scorer(number).protocol)
        if weights.config:
            source += f" (stage {weights.stage}, step {weights.step:,})"
        if self.cfg.TEST.ORACLE_CLASSES:
            protocol += ", with the true classes given"
        return Provenance(
            weights=source,
            weights_digest=digests.digest_of_weights(weights.state),
            annotations_digest=annotations,
            images_digest=images,
            settings=settings,
            protocol=protocol,
            notes=self.notes(number),
            thresholds=None if self.chooses_thresholds else weights.thresholds,
        )

    @cached_property
    def _tests(self) -> dict[str, tuple[str, str, dict[str, Any]]]:
        """Each test set's `Provenance.test`."""
        settings = {
            key: as_dict(value)
            for key, value in flatten(self.cfg).items()
            if key.startswith("TEST.") or key.endswith("_TEST") or key in _SETTINGS
            if not key.startswith(_NOT_SETTINGS)
        }
        return {
            dataset.name: (
                digests.digest_of_test_annotations(dataset.store),
                digests.digest_of_files(dataset.paths),
                settings,
            )
            for dataset in self.datasets
        }
