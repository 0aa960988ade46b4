"""One stage of a run: its checks, its model, its training and its evaluation."""

import logging
from contextlib import closing
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.checkpoint import run_folder
from longtail.checkpoint.matching import load_weights
from longtail.checkpoint.models import load_model
from longtail.checkpoint.provenance import Evaluation
from longtail.checkpoint.saving import (
    BEST,
    Checkpoint,
    StageCheckpoints,
    make_checkpoint,
    save_checkpoint,
)
from longtail.checkpoint.weight_files import FINAL, Weights, from_checkpoint
from longtail.config import apply_overrides, editable_copy
from longtail.engine.best import BestCheckpoint
from longtail.engine.evaluator import Evaluator
from longtail.engine.fitting import Fitting
from longtail.engine.forecast import Forecast
from longtail.engine.loop import seed_torch, train_stage
from longtail.engine.metrics import MetricsWriter
from longtail.engine.optimizer import Schedule
from longtail.engine.run_data import RunData, shows_object_centric
from longtail.engine.step import training_step
from longtail.engine.writers import Writers
from longtail.errors import UserError
from longtail.modeling import DetectionModel, build_model
from longtail.mosaicos.pseudo_labels import LABELLING_OVERRIDES, check_output, label_images
from longtail.mosaicos.pseudo_labels.classifier import check_classifier
from longtail.names import PSEUDO_LABEL_METHODS

logger = logging.getLogger(__name__)


@dataclass
class StageRun:
    number: int
    name: str
    cfg: CfgNode
    run_cfg: CfgNode
    data: RunData
    device: torch.device
    evaluator: Evaluator
    writers: Writers

    def __post_init__(self) -> None:
        self.classes, self.outputs = self.data.classes, self.evaluator.outputs
        self.folder = self.outputs.folder / self.name
        self.length, self.files = self.cfg.SOLVER.MAX_ITER, StageCheckpoints(self.folder)
        self.best = BestCheckpoint(self.folder, self.evaluator)
        self._unused_models: list[DetectionModel] = []

    def prepare(self) -> None:
        """Builds what training will need. A run prepares all stages first, to find any mistake."""
        cfg = self.cfg
        self._warn_of_short_schedule()
        self._unused_models.append(self._build())
        self.batches = self.data.batches(cfg, self.number, self._unused_models[0].size_divisibility)
        if self.labelling_method == "lore":
            check_classifier(cfg.PSEUDO_LABELS.LORE.CLASSIFIER)

    def _warn_of_short_schedule(self) -> None:
        solver = self.cfg.SOLVER
        decays = solver.STEPS if solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR" else ()
        last_steps = {"WARMUP_ITERS": solver.WARMUP_ITERS - 1, "STEPS": max(decays, default=0)}
        for key, step in last_steps.items():
            if step >= self.length:
                ends = f"Stage {self.name} ends after {self.length:,} steps"
                logger.warning(f"{ends}, before it reaches SOLVER.{key} {solver[key]}.")

    def check_outputs(self) -> None:
        """Checkpoints are not among these: a damaged one gets another name, and is not replaced."""
        paths = [self.folder / run_folder.METRICS, *self.evaluator.files(self.folder)]
        if self.keeps_best:
            paths += [self.best.path, self.folder.parent / BEST]
            paths += self.evaluator.files(self.best.folder)
        self.outputs.check(paths)
        if self.labelling_method and not self.files.newest_first():
            check_output(self.folder / run_folder.PSEUDO_LABELS)

    @property
    def num_images(self) -> int:
        """Those that it trains on, of all kinds."""
        shown = self.data.object_centric(self.cfg) if shows_object_centric(self.cfg) else ()
        return self.batches.num_images + len(shown)

    @property
    def keeps_best(self) -> bool:
        return bool(self.cfg.TEST.EVAL_PERIOD) or self.best.path.exists()

    def _build(self) -> DetectionModel:
        seed_torch(self.cfg.SEED, self.number)
        return build_model(self.cfg, self.classes)

    def model(self, weights: Weights | None, is_starting: bool = False) -> DetectionModel:
        model = self._unused_models.pop() if self._unused_models else self._build()
        if weights:
            reset = self.cfg.MODEL.RESET if is_starting else ()
            load_weights(model.network, weights, self.classes, exactly=False, reset=reset)
        return model.place(self.device)

    def checkpoint(self, model: DetectionModel, step: int) -> Checkpoint:
        checkpoint = make_checkpoint(model.network, self.run_cfg, self.classes, self.name, step)
        return checkpoint | {"data": self.data.digests}

    def weights(self, checkpoint: Checkpoint) -> Weights:
        is_final = checkpoint["step"] == self.length
        path = self.files.final if is_final else self.files.numbered(checkpoint["step"])
        return from_checkpoint(str(path), checkpoint)

    @property
    def labelling_method(self) -> str | None:
        """The pseudo-label method, if the stage labels its images with the model it starts from."""
        mosaic = self.cfg.INPUT.MOSAIC
        return mosaic.BOXES if mosaic.SHARE and mosaic.BOXES in PSEUDO_LABEL_METHODS else None

    def make_pseudo_labels(self, weights: Weights | None, their_cfg: CfgNode) -> None:
        if not (method := self.labelling_method):
            return
        if not weights:
            raise UserError(f"INPUT.MOSAIC.BOXES {method} needs a stage before, or MODEL.WEIGHTS.")
        cfg = apply_overrides(editable_copy(their_cfg), LABELLING_OVERRIDES)
        cfg.PSEUDO_LABELS = self.cfg.PSEUDO_LABELS
        model = load_model(cfg, weights, self.classes, self.device)
        images, output = self.data.object_centric(self.cfg), self.folder / run_folder.PSEUDO_LABELS
        label_images(model, cfg, self.classes, images, method, output)

    def train(self, model: DetectionModel, checkpoint: Checkpoint | None, steps_after: int) -> None:
        """From the start or from one of its own checkpoints. Later stages have `steps_after`."""
        cfg, first = self.cfg, checkpoint["step"] if checkpoint else 0
        if self.labelling_method:
            labels = self.folder / run_folder.PSEUDO_LABELS
            if checkpoint:
                self.data.follow_moved_labels(labels, cfg)
            labelled = apply_overrides(editable_copy(cfg), ["INPUT.MOSAIC.BOXES", labels])
            self.batches = self.data.batches(labelled, self.number, self.batches.size_divisibility)
        comm.synchronize()  # everyone has read the checkpoint
        if comm.is_main_process():
            if checkpoint:
                self._change_length(checkpoint)
            self.files.reopen(self.outputs, first)
            for outdated in (self.folder, self.folder.parent):
                Evaluation.remove(self.outputs, outdated)

        fitting = Fitting(cfg, self.data, model)
        if not checkpoint:
            seed_torch(cfg.SEED, self.number, comm.get_rank())
            fitting.calibrate()

        def save(taken: int) -> None:
            if comm.is_main_process():
                state = self.checkpoint(model, taken) | step.optimizer.state_dict()
                is_final, keep = taken == self.length, cfg.SOLVER.KEEP_CHECKPOINTS
                self.files.save(state, self.outputs, is_final, keep)

        def test(taken: int) -> None:
            metrics.write_scores(taken - 1, self._evaluate(model, taken).results)

        steps_left = self.length - first + steps_after
        forecast = Forecast(steps_left, self.batches.num_images, cfg.SOLVER.IMS_PER_BATCH)
        metrics = MetricsWriter(
            self.outputs,
            self.writers,
            self.folder,
            first,
            self.length,
            forecast,
            model.take_metrics,
        )
        with closing(metrics), training_step(cfg, model, steps_left) as step:
            if checkpoint:
                step.optimizer.load_state_dict(checkpoint)
                is_due = cfg.TEST.EVAL_PERIOD and first % cfg.TEST.EVAL_PERIOD == 0
                if is_due and not metrics.has_scores(first - 1):  # it stopped while evaluating
                    fitting.fit()
                    test(first)
                    metrics.restart_clock()
            train_stage(
                cfg, self.number, first, step, self.batches, metrics, fitting.fit, save, test
            )

    def _change_length(self, checkpoint: Checkpoint) -> None:
        """Keeps the model of a finished stage that goes on, and reports a jump in learning rate."""
        step, solvers = checkpoint["step"], (self.weights(checkpoint).cfg.SOLVER, self.cfg.SOLVER)
        old, new = map(Schedule.from_config, solvers)
        kept = self.folder / f"finished_{step:07d}"
        if step == old.length and not (kept / FINAL).exists():
            if evaluation := Evaluation.read(self.folder):
                evaluation.write(self.outputs, kept)
                checkpoint = checkpoint | {"thresholds": evaluation.thresholds}
            save_checkpoint(checkpoint, self.outputs, kept / FINAL)
            logger.info(f"The finished model of {step:,} steps is kept as {kept / FINAL}.")
        if old.length != new.length and new.cosine_end is not None:
            base = self.cfg.SOLVER.BASE_LR
            logger.warning(
                f"Stage {self.name} had {old.length:,} steps and now has {new.length:,}, so its "
                f"cosine schedule restarts from a learning rate of {base * new(step):.2g}. "
                f"It had reached {base * old(step - 1):.2g}."
            )

    def _evaluate(self, model: DetectionModel, step: int) -> Evaluation:
        checkpoint = self.checkpoint(model, step)
        evaluation = self.evaluator(model, self.weights(checkpoint), self.folder)
        if comm.is_main_process() and self.keeps_best:
            self.best.offer(checkpoint, evaluation)
        return evaluation

    def test(self, model: DetectionModel) -> None:
        """Evaluates the stage's final model, and saves the results."""
        evaluation = self._evaluate(model, self.length)
        if comm.is_main_process():
            metrics = MetricsWriter(
                self.outputs, self.writers, self.folder, self.length, self.length, Forecast()
            )
            with closing(metrics):
                metrics.write_scores(self.length - 1, evaluation.results)
            evaluation.write(self.outputs, self.folder)

    def test_again_if_outdated(self) -> None:
        """For a stage that finished before the run was resumed."""
        checkpoint = self.files.latest()
        if checkpoint and checkpoint["step"] == self.length:
            weights = self.weights(checkpoint)
            if not self.evaluator.is_saved(weights, self.folder):
                self.test(self.model(weights))
        elif not self.evaluator.is_saved(None, self.folder) and comm.is_main_process():
            if evaluation := Evaluation.read(self.folder):
                evaluation.write(self.outputs, run_folder.unused_path(self.folder / "earlier_1"))
                Evaluation.remove(self.outputs, self.folder)
            logger.warning(f"Stage {self.name} has no current scores: {self.files.final} is gone.")
