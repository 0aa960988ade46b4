"""A training run: every stage in order, from the start or from where it stopped."""

import logging
import os
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail import run_folder
from longtail.config import Stage, apply_overrides, as_dict, stages_of
from longtail.console import logging_to
from longtail.engine.checkpoints import (
    FINAL,
    Checkpoint,
    StageCheckpoints,
    make_checkpoint,
    save_checkpoint,
)
from longtail.engine.data import RunData, check_pictures, check_test_set
from longtail.engine.device import choose_device, choose_ops, choose_precision
from longtail.engine.loop import seed_torch, train_stage
from longtail.engine.metrics import BoxLossTally, MetricsWriter
from longtail.engine.models import adopt_settings, build_model, load_model
from longtail.engine.pseudo_labels import LABELLING_OVERRIDES, label_pictures
from longtail.engine.resume import check_continues, latest_checkpoint
from longtail.engine.step import training_step
from longtail.engine.testing import evaluate
from longtail.errors import UserError
from longtail.evaluation.protocol import Protocol
from longtail.evaluation.scoring import HEADLINE, Scores, format_scores
from longtail.modeling import LongTailRCNN
from longtail.modeling.weight_files import Weights, from_checkpoint, read_file, read_weights
from longtail.modeling.weights import load_weights
from longtail.names import PSEUDO_LABEL_METHODS

logger = logging.getLogger(__name__)


def train(cfg: CfgNode, resume: bool = False) -> Path:
    """Runs a validated config in its OUTPUT_DIR, which it returns."""
    cfg, folder = cfg.clone(), Path(cfg.OUTPUT_DIR).expanduser()
    if not resume and run_folder.holds_a_run(folder):
        raise UserError(f"OUTPUT_DIR {folder} holds a run. Add --resume, or choose a new folder.")
    with ExitStack() as stack, choose_ops(cfg):
        if comm.is_main_process():
            stack.enter_context(run_folder.claim(folder))
            stack.enter_context(logging_to(folder / "log.txt"))
        checkpoint = latest_checkpoint(folder) if resume else None
        if checkpoint:
            weights: Weights | None = from_checkpoint(f"the checkpoint in {folder}", checkpoint)
        else:
            weights = read_weights(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS else None
        if weights:
            adopt_settings(cfg, weights)
        if cfg.SEED < 0:
            drawn = comm.all_gather(secrets.randbits(31))[0]
            cfg.SEED = checkpoint["config"]["SEED"] if checkpoint else drawn
        data = RunData(stages_of(cfg))
        if (
            cfg.MODEL.MASK_ON
            and not any(data.has_masks(own) for _, own in stages_of(cfg))
            and not (weights and weights.has_mask_head)
        ):
            logger.warning("The training data has no masks, so the model will find boxes only.")
            cfg.MODEL.MASK_ON = False
        if checkpoint:
            check_continues(cfg, checkpoint)
        Run(cfg, folder, data).train(weights, checkpoint)
    return folder


class Run:
    """Making one checks all that any stage will need."""

    def __init__(self, cfg: CfgNode, folder: Path, data: RunData) -> None:
        self.cfg, self.folder, self.device = cfg, folder, choose_device(cfg)
        self.stages = stages_of(cfg)
        self.data = data
        self.classes, self.batches = self.data.classes, []
        for number, stage in enumerate(self.stages):
            _drop_idle_mask_loss(stage, self.data)
            _warn_of_short_schedule(stage)
            with torch.device("meta"):
                model = build_model(stage.cfg, self.classes, torch.device("meta"))
            self.batches.append(
                self.data.batches(stage.cfg, number, model.backbone.size_divisibility)
            )
        tests = {data.name: data for _, own in self.stages for data in self.data.test(own)}
        for dataset in tests.values():
            check_test_set(dataset, self.classes)
            if comm.is_main_process():
                check_pictures(dataset)

    def train(self, weights: Weights | None, checkpoint: Checkpoint | None) -> None:
        if checkpoint and weights and weights.classes != self.classes:
            raise UserError("Cannot resume: the annotations in DATASETS.TRAIN have changed.")
        first = (
            [stage.name for stage in self.stages].index(checkpoint["stage"]) if checkpoint else 0
        )
        precision = str(choose_precision(self.cfg, self.device)).removeprefix("torch.")
        processes = f"{comm.get_world_size()} × " if comm.get_world_size() > 1 else ""
        logger.info(
            f"Training on {processes}{self.device.type} in {precision}, seed {self.cfg.SEED}."
        )

        for number, stage in enumerate(self.stages):
            home = self.folder / stage.name
            if number < first:
                if self._lacks_results(stage):
                    earlier = from_checkpoint(stage.name, read_file(home / FINAL))
                    self._test(self._model(number, earlier), stage)
                continue
            own = checkpoint if number == first else None
            model = self._model(number, weights, () if own else stage.cfg.MODEL.RESET)
            if comm.is_main_process() and number == first:
                run_folder.Description(
                    as_dict(self.cfg), self.classes, os.getcwd(), trained=True
                ).write(self.folder)
            if not own or own["step"] < stage.cfg.SOLVER.MAX_ITER:
                self._use_pseudo_labels(number, weights, is_resumed=bool(own))
                self._train_stage(number, model, own)
            done = make_checkpoint(
                model, self.cfg, self.classes, stage.name, stage.cfg.SOLVER.MAX_ITER
            )
            weights = from_checkpoint(f"stage {stage.name}", done)
            if comm.is_main_process() and stage is self.stages[-1]:
                save_checkpoint(done, self.folder / FINAL)
            if self._lacks_results(stage):
                self._test(model, stage)
        if comm.is_main_process():
            self._conclude()

    def _model(
        self, number: int, weights: Weights | None, reset: Sequence[str] = ()
    ) -> LongTailRCNN:
        seed_torch(self.cfg.SEED, number)
        model = build_model(self.stages[number].cfg, self.classes, self.device)
        if weights:
            load_weights(model, weights, self.classes, exactly=False, reset=reset)
        return model

    def _use_pseudo_labels(self, number: int, weights: Weights | None, is_resumed: bool) -> None:
        """If the stage asks for it, has the model that it starts from label its pictures."""
        name, cfg = self.stages[number]
        method, path = cfg.INPUT.MOSAIC.BOXES, self.folder / name / "pseudo_labels.json"
        if method not in PSEUDO_LABEL_METHODS or not cfg.INPUT.MOSAIC.SHARE:
            return
        if not is_resumed:
            if not weights:
                raise UserError(
                    f"INPUT.MOSAIC.BOXES {method} needs a stage before, or MODEL.WEIGHTS."
                )
            teacher = apply_overrides(
                self.stages[max(number - 1, 0)].cfg.clone(), LABELLING_OVERRIDES
            )
            teacher.PSEUDO_LABELS = cfg.PSEUDO_LABELS
            model = load_model(teacher, weights, self.classes, self.device)
            label_pictures(
                model, teacher, self.classes, self.data.object_centric(cfg), method, path
            )
        labelled = apply_overrides(cfg.clone(), ["INPUT.MOSAIC.BOXES", str(path)])
        self.batches[number] = self.data.batches(
            labelled, number, self.batches[number].size_divisibility
        )

    def _train_stage(self, number: int, model: LongTailRCNN, checkpoint: Checkpoint | None) -> None:
        name, cfg = self.stages[number]
        home, length = self.folder / name, cfg.SOLVER.MAX_ITER
        files, first_step = StageCheckpoints(home), checkpoint["step"] if checkpoint else 0
        resumed = f", resuming after {first_step:,}" if checkpoint else ""
        logger.info(f"Stage {number + 1} of {len(self.stages)}, {name}: {length:,} steps{resumed}.")
        comm.synchronize()  # everyone has read the checkpoint
        if comm.is_main_process():
            files.reopen(first_step)
            for outdated in (home, self.folder):
                (outdated / run_folder.RESULTS).unlink(missing_ok=True)

        def save(step: int) -> None:
            if comm.is_main_process():
                state = make_checkpoint(model, self.cfg, self.classes, name, step)
                files.save(
                    state | train_step.optimizer.state_dict(),
                    step == length,
                    cfg.SOLVER.KEEP_CHECKPOINTS,
                )

        def test(step: int) -> None:
            results = evaluate(model, cfg, self.data.test(cfg), self.classes, home)
            metrics.write(step - 1, _scalars(results))

        steps_after = sum(later.cfg.SOLVER.MAX_ITER for later in self.stages[number + 1 :])
        with (
            closing(
                MetricsWriter(
                    home, first_step, length, steps_after, BoxLossTally(model, self.classes)
                )
            ) as metrics,
            training_step(cfg, model, length - first_step + steps_after) as train_step,
        ):
            if checkpoint:
                train_step.optimizer.load_state_dict(checkpoint)
            batches = self.batches[number]
            train_stage(cfg, number, first_step, train_step, batches, metrics, save, test)

    def _lacks_results(self, stage: Stage) -> bool:
        saved = run_folder.read_results(self.folder / stage.name)
        return bool(comm.all_gather(saved is None or set(saved) != set(stage.cfg.DATASETS.TEST))[0])

    def _test(self, model: LongTailRCNN, stage: Stage) -> None:
        home, length = self.folder / stage.name, stage.cfg.SOLVER.MAX_ITER
        results = evaluate(model, stage.cfg, self.data.test(stage.cfg), self.classes, home)
        if comm.is_main_process():
            with closing(MetricsWriter(home, length, length, 0)) as metrics:
                metrics.write(length - 1, _scalars(results))
            run_folder.write_results(home, results)

    def _conclude(self) -> None:
        by_stage = {
            name: run_folder.read_results(self.folder / name) or {} for name, _ in self.stages
        }
        last = self.stages[-1]
        run_folder.write_results(self.folder, by_stage[last.name])
        for dataset in self.data.test(last.cfg):
            rows = {
                name: own[dataset.name] for name, own in by_stage.items() if dataset.name in own
            }
            title = f"{dataset.name}, {Protocol.allowing(dataset.store, last.cfg.TEST.DETECTIONS_PER_IMAGE)}"
            logger.info(f"{title}\n{format_scores(rows, 'stage')}")
        logger.info(f"The model is {self.folder / FINAL}.")


def _drop_idle_mask_loss(stage: Stage, data: RunData) -> None:
    """With no masks to learn from, the mask head stays out of the optimiser altogether."""
    model = stage.cfg.MODEL
    if not data.has_masks(stage.cfg):
        model.LOSSES = tuple(name for name in model.LOSSES if name != "mask")


def _warn_of_short_schedule(stage: Stage) -> None:
    solver = stage.cfg.SOLVER
    decays = solver.STEPS if solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR" else ()
    for key, step in (("WARMUP_ITERS", solver.WARMUP_ITERS - 1), ("STEPS", max(decays, default=0))):
        if step >= solver.MAX_ITER:
            ends = f"Stage {stage.name} ends after {solver.MAX_ITER:,} steps"
            logger.warning(f"{ends}, before it reaches SOLVER.{key} {solver[key]}.")


def _scalars(results: dict[str, Scores]) -> dict[str, float]:
    """The headline figures under detectron2's names for them."""
    return {
        f"{dataset}/" * (len(results) > 1) + f"{kind}/{key}": value
        for dataset, scores in results.items()
        for kind, metrics in scores.items()
        for key in HEADLINE
        if (value := metrics[key]) is not None
    }
