"""One training step, as fast as the device allows."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import torch
from detectron2.config import CfgNode

from longtail.acceleration.device import choose_precision, own_stream
from longtail.acceleration.fast_path import FastPath
from longtail.acceleration.layers import Layers, choose_layers
from longtail.distributed import RunningStatistics, copy_parameters_from_first_process
from longtail.engine.optimizer import Optimizer
from longtail.modeling.interface import DetectionModel, Losses
from longtail.structures.batch import Batch


class TrainingStep:
    def __init__(
        self, model: DetectionModel, optimizer: Optimizer, precision: torch.dtype, layers: Layers
    ) -> None:
        copy_parameters_from_first_process(model)
        self.model, self.optimizer, self.device = model, optimizer, model.device
        self.fast_path = FastPath(model, precision, optimizer.scaler.scale, layers)
        self.statistics = RunningStatistics(model)

    def __call__(self, parts: Sequence[Batch], step: int) -> Losses:
        """Takes a step on the mean gradient of `parts`. The losses stay on the device."""
        self.model.progress.fill_(step / self.optimizer.schedule.length)
        losses = self.fast_path(parts)
        self.statistics.merge()
        self.optimizer.step(step)
        return losses


@contextmanager
def training_step(cfg: CfgNode, model: DetectionModel, steps_left: int) -> Iterator[TrainingStep]:
    """The step for a stage, after which the run has `steps_left` in all."""
    precision, layers = choose_precision(cfg, model.device), choose_layers(cfg, model, steps_left)
    # A run that is long enough to compile also repays cuDNN's search.
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK or layers.compiled is not None
    # Graphs cannot be captured on the default stream, and autograd must see one stream only.
    with own_stream(model.device):
        optimizer = Optimizer(cfg.SOLVER, model.train(), precision)
        step = TrainingStep(model, optimizer, precision, layers)
        with closing(step.fast_path):
            yield step
