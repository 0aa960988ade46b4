"""Keeping a stage's best checkpoint, by box AP on its first test set."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from detectron2.utils import comm

from longtail.checkpoint import run_folder
from longtail.checkpoint.provenance import Evaluation
from longtail.checkpoint.saving import BEST, Checkpoint, save_checkpoint
from longtail.checkpoint.weight_files import Weights, from_checkpoint, read_file
from longtail.engine.evaluator import Evaluator
from longtail.errors import UserError
from longtail.modeling import DetectionModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BestCheckpoint:
    """The stage's model_best.pth, and its results in the sub-folder best."""

    stage_folder: Path
    evaluator: Evaluator

    @property
    def path(self) -> Path:
        return self.stage_folder / BEST

    @property
    def folder(self) -> Path:
        return self.stage_folder / "best"

    def offer(self, checkpoint: Checkpoint, evaluation: Evaluation) -> None:
        """Keeps the checkpoint if it beats the best so far. Of equals, the later is kept."""
        score, best = evaluation.box_ap, Evaluation.read(self.folder)
        if score is None or (best and best.box_ap is not None and best.box_ap > score):
            return
        for outdated in self.folder.glob(run_folder.PREDICTIONS):
            self.evaluator.outputs.remove(outdated)
        self._keep(checkpoint, evaluation)
        logger.info(f"Box AP {score:.2f} is the best so far, so the model is kept as {self.path}.")

    def refresh(self, build: Callable[[Weights], DetectionModel]) -> None:
        """Evaluates the best again if its test has changed, so that later scores compare with it.

        Every process must call this.
        """
        try:
            checkpoint = read_file(self.path)
        except UserError:  # there is none, or it is damaged
            if comm.is_main_process():
                Evaluation.remove(self.evaluator.outputs, self.folder)
            return
        weights = from_checkpoint(str(self.path), checkpoint)
        if not self.evaluator.is_saved(weights, self.folder):
            evaluation = self.evaluator(build(weights), weights, self.folder)
            if comm.is_main_process():
                self._keep(checkpoint, evaluation)

    def _keep(self, checkpoint: Checkpoint, evaluation: Evaluation) -> None:
        outputs = self.evaluator.outputs
        save_checkpoint(checkpoint | {"thresholds": evaluation.thresholds}, outputs, self.path)
        evaluation.write(outputs, self.folder)
