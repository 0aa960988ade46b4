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
from longtail.engine.interrupts import Interrupted, deferring_signals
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
    save: Callable[[int], None],
    test: Callable[[int], None],
) -> None:
    """Trains to SOLVER.MAX_ITER. `save` and `test` are given the number of steps taken."""
    length, device, optimizer = cfg.SOLVER.MAX_ITER, train_step.device, train_step.optimizer
    steps, alone = range(first_step, length), comm.get_world_size() == 1
    broken = BrokenImages(batches.num_images, cfg.DATALOADER.MAX_BROKEN_SHARE)
    loader = load_ahead(batches, steps, cfg.DATALOADER.NUM_WORKERS, device)
    with deferring_signals() as stop, closing(loader):
        for step, data in zip(steps, loader, strict=True):
            broken.unreported |= data.broken
            seed_torch(cfg.SEED, stage_number, step, comm.get_rank())
            metrics.add(train_step(data.parts, step))

            taken = step + 1
            saves = taken == length or taken % cfg.SOLVER.CHECKPOINT_PERIOD == 0
            tests = taken < length and taken % (cfg.TEST.EVAL_PERIOD or length) == 0
            logs = saves or tests or taken % LOG_PERIOD == 0 or step == first_step
            signal_number = stop.agreed(device) if logs or alone else 0
            if logs or signal_number:
                broken.report()
                metrics.flush(step, optimizer.base_rate * optimizer.schedule(step))
            if saves or signal_number:
                save(taken)
            if signal_number:
                logger.info(f"Stopped and saved at step {taken:,}. --resume continues the run.")
                raise Interrupted(signal_number)
            if tests:
                test(taken)
                metrics.restart_clock()
    if signal_number := stop.agreed(device):  # during the last save
        raise Interrupted(signal_number)


class BrokenImages:
    """Names each skipped picture once, and stops the run when there are too many."""

    def __init__(self, total: int, most_share: float) -> None:
        self.total, self.most_share = total, most_share
        self.paths = SkippedImages()
        self.unreported: dict[str, str] = {}

    def report(self) -> None:
        """All processes must call this at the same step."""
        self.paths.report(ChainMap(*comm.all_gather(self.unreported)))
        self.unreported = {}
        if len(self.paths) > np.ceil(self.most_share * self.total):
            raise UserError(
                f"{len(self.paths):,} of {self.total:,} pictures are broken, which is over "
                f"DATALOADER.MAX_BROKEN_SHARE ({self.most_share}): {some(sorted(self.paths), 3)}."
            )
