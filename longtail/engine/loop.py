"""The training loop of one stage."""

import logging
from collections import ChainMap
from collections.abc import Callable
from contextlib import closing

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.data.images import SkippedImages
from longtail.data.loader import TrainingBatches, load_ahead
from longtail.engine.interrupts import deferring_signals
from longtail.engine.metrics import MetricsWriter
from longtail.engine.step import TrainingStep
from longtail.errors import UserError, some

logger = logging.getLogger(__name__)

LOG_PERIOD = 20


def seed_torch(*position: int) -> None:
    """Random numbers follow from where the run is, so a checkpoint need not hold them."""
    torch.manual_seed(int(np.random.SeedSequence(position).generate_state(1)[0]))


def train_stage(
    cfg: CfgNode,
    stage_number: int,
    first_step: int,
    train_step: TrainingStep,
    batches: TrainingBatches,
    metrics: MetricsWriter,
    fit: Callable[[], None],
    save: Callable[[int], None],
    test: Callable[[int], None],
) -> None:
    """Trains to SOLVER.MAX_ITER. `save` and `test` are given the number of steps taken."""
    length, optimizer = cfg.SOLVER.MAX_ITER, train_step.optimizer
    steps, saved_at = range(first_step, length), first_step
    broken = BrokenImages(batches.num_images, cfg.DATALOADER.MAX_BROKEN_SHARE)

    def log(step: int) -> None:
        broken.report()
        train_step.fast_path.layers.agree()
        metrics.flush(step, optimizer.base_rate * optimizer.schedule(step))

    # Signals are not deferred yet: this may take minutes, and there is no step to lose.
    if train_step.fast_path.layers.names:
        train_step.fast_path.check(batches(first_step).parts)
        metrics.restart_clock()
    loader = load_ahead(batches, steps, cfg.DATALOADER.NUM_WORKERS, train_step.device)
    with deferring_signals() as stop, closing(loader):
        for step in steps:
            try:
                data = next(loader)
            except UserError as error:
                stop.error = error
            if cause := stop.agreed():
                if step > saved_at:
                    log(step - 1)
                    save(step)
                logger.info(f"Stopped and saved at step {step:,}. --resume continues the run.")
                raise cause
            broken.unreported |= data.broken
            seed_torch(cfg.SEED, stage_number, step, comm.get_rank())
            metrics.writers.go_to(step)
            metrics.add(train_step(data.parts, step))

            taken = step + 1
            tests = taken < length and taken % (cfg.TEST.EVAL_PERIOD or length) == 0
            # A scheduler's patience after a signal may be shorter than an evaluation.
            saves = tests or taken == length or taken % cfg.SOLVER.CHECKPOINT_PERIOD == 0
            if saves or taken % LOG_PERIOD == 0 or step == first_step:
                log(step)
            if tests or taken == length:
                fit()
            if saves:
                save(taken)
                saved_at = taken
            if tests:
                test(taken)
                metrics.restart_clock()
    if cause := stop.agreed():  # during the last step
        raise cause


class BrokenImages:
    """Names each skipped image once, and stops the run when there are too many."""

    def __init__(self, total: int, max_share: float) -> None:
        self.total, self.max_share = total, max_share
        self.paths = SkippedImages()
        self.unreported: dict[str, str] = {}

    def report(self) -> None:
        """All processes must call this at the same step."""
        self.paths.report(ChainMap(*comm.all_gather(self.unreported)))
        self.unreported = {}
        if len(self.paths) > np.ceil(self.max_share * self.total):
            raise UserError(
                f"{len(self.paths):,} of {self.total:,} images are broken, which is over "
                f"DATALOADER.MAX_BROKEN_SHARE ({self.max_share}): {some(sorted(self.paths), 3)}."
            )
