"""One stage of a run: its checks, its model, its training and its evaluation."""

import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.checkpoint import run_folder
from longtail.checkpoint.matching import load_weights
from longtail.checkpoint.models import build_model, load_model
from longtail.checkpoint.saving import Checkpoint, StageCheckpoints, make_checkpoint
from longtail.checkpoint.weight_files import Weights
from longtail.config import apply_overrides
from longtail.engine.loop import seed_torch, train_stage
from longtail.engine.metrics import BoxLossTally, MetricsWriter
from longtail.engine.run_data import RunData
from longtail.engine.step import training_step
from longtail.engine.testing import evaluate
from longtail.errors import UserError
from longtail.modeling import LongTailRCNN
from longtail.mosaicos.pseudo_labels import LABELLING_OVERRIDES, label_images
from longtail.mosaicos.pseudo_labels.classifier import ImageClassifier
from longtail.names import PSEUDO_LABEL_METHODS

logger = logging.getLogger(__name__)


@dataclass
class StageRun:
    """Making one checks all that the stage will need, so a run makes them all before it trains."""

    number: int
    name: str
    cfg: CfgNode
    run_cfg: CfgNode
    data: RunData
    device: torch.device

    def __post_init__(self) -> None:
        cfg, self.classes = self.cfg, self.data.classes
        self.folder = Path(cfg.OUTPUT_DIR).expanduser() / self.name
        self.length, self.files = cfg.SOLVER.MAX_ITER, StageCheckpoints(self.folder)
        self._warn_of_short_schedule()
        # Layers that the data cannot train stay out of the optimiser.
        if cfg.INPUT.MOSAIC.SHARE == 1 and cfg.INPUT.MOSAIC.TEACH == "classifier":
            cfg.MODEL.LOSSES = ("cls",)
        if not self.data.has_masks(cfg):
            cfg.MODEL.LOSSES = tuple(name for name in cfg.MODEL.LOSSES if name != "mask")
        with torch.device("meta") as meta:
            backbone = build_model(cfg, self.classes, meta).backbone
        self.batches = self.data.batches(cfg, self.number, backbone.size_divisibility)
        if self.labelling_method == "lore":
            ImageClassifier(cfg.PSEUDO_LABELS.LORE.CLASSIFIER, len(self.classes), torch.float32)

    def _warn_of_short_schedule(self) -> None:
        solver = self.cfg.SOLVER
        decays = solver.STEPS if solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR" else ()
        last_steps = {"WARMUP_ITERS": solver.WARMUP_ITERS - 1, "STEPS": max(decays, default=0)}
        for key, step in last_steps.items():
            if step >= self.length:
                ends = f"Stage {self.name} ends after {self.length:,} steps"
                logger.warning(f"{ends}, before it reaches SOLVER.{key} {solver[key]}.")

    def model(self, weights: Weights | None, is_starting: bool) -> LongTailRCNN:
        seed_torch(self.cfg.SEED, self.number)
        model = build_model(self.cfg, self.classes, self.device)
        if weights:
            reset = self.cfg.MODEL.RESET if is_starting else ()
            load_weights(model, weights, self.classes, exactly=False, reset=reset)
        return model

    def checkpoint(self, model: LongTailRCNN, step: int) -> Checkpoint:
        return make_checkpoint(model, self.run_cfg, self.classes, self.name, step)

    @property
    def labelling_method(self) -> str | None:
        """How the stage has its pictures labelled by the model it starts from, if it does."""
        mosaic = self.cfg.INPUT.MOSAIC
        return mosaic.BOXES if mosaic.SHARE and mosaic.BOXES in PSEUDO_LABEL_METHODS else None

    def make_pseudo_labels(self, weights: Weights | None, their_cfg: CfgNode) -> None:
        if not (method := self.labelling_method):
            return
        if not weights:
            raise UserError(f"INPUT.MOSAIC.BOXES {method} needs a stage before, or MODEL.WEIGHTS.")
        cfg = apply_overrides(their_cfg.clone(), LABELLING_OVERRIDES)
        cfg.PSEUDO_LABELS = self.cfg.PSEUDO_LABELS
        model = load_model(cfg, weights, self.classes, self.device)
        pictures, output = (
            self.data.object_centric(self.cfg),
            self.folder / run_folder.PSEUDO_LABELS,
        )
        label_images(model, cfg, self.classes, pictures, method, output)

    def train(self, model: LongTailRCNN, checkpoint: Checkpoint | None, steps_after: int) -> None:
        """From the start or from one of its own checkpoints. Later stages have `steps_after`."""
        cfg, first = self.cfg, checkpoint["step"] if checkpoint else 0
        if self.labelling_method:
            labels = ["INPUT.MOSAIC.BOXES", self.folder / run_folder.PSEUDO_LABELS]
            labelled = apply_overrides(cfg.clone(), labels)
            self.batches = self.data.batches(labelled, self.number, self.batches.size_divisibility)
        comm.synchronize()  # everyone has read the checkpoint
        if comm.is_main_process():
            self.files.reopen(first)
            for outdated in (self.folder, self.folder.parent):
                (outdated / run_folder.RESULTS).unlink(missing_ok=True)

        def save(taken: int) -> None:
            if comm.is_main_process():
                state = self.checkpoint(model, taken) | step.optimizer.state_dict()
                self.files.save(state, taken == self.length, cfg.SOLVER.KEEP_CHECKPOINTS)

        def test(taken: int) -> None:
            results = evaluate(model, cfg, self.data.test(cfg), self.classes, self.folder)
            metrics.write_scores(taken - 1, results)

        tally = BoxLossTally(model, self.classes)
        metrics = MetricsWriter(self.folder, first, self.length, steps_after, tally)
        with closing(metrics), training_step(cfg, model, self.length - first + steps_after) as step:
            if checkpoint:
                step.optimizer.load_state_dict(checkpoint)
            train_stage(cfg, self.number, first, step, self.batches, metrics, save, test)

    @property
    def lacks_results(self) -> bool:
        """As the first process sees it, so that all agree."""
        saved = run_folder.read_results(self.folder)
        return comm.all_gather(saved is None or set(saved) != set(self.cfg.DATASETS.TEST))[0]

    def test(self, model: LongTailRCNN) -> None:
        results = evaluate(model, self.cfg, self.data.test(self.cfg), self.classes, self.folder)
        if comm.is_main_process():
            with closing(MetricsWriter(self.folder, self.length, self.length, 0)) as metrics:
                metrics.write_scores(self.length - 1, results)
            run_folder.write_results(self.folder, results)
