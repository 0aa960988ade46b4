"""One training step, as fast as the device allows."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.nn.parallel import DistributedDataParallel

from longtail.acceleration.compiling import BREAK_EVEN_PIXELS, Compiled
from longtail.acceleration.device import autocast, choose_precision
from longtail.acceleration.graphs import CudaRecorder, Losses, Recorder, Replayer
from longtail.engine.optimizer import Optimizer
from longtail.modeling import LongTailRCNN
from longtail.ops.dispatch import kernels_for
from longtail.structures.batch import Batch

logger = logging.getLogger(__name__)


class TrainingStep:
    def __init__(
        self,
        model: LongTailRCNN,
        optimizer: Optimizer,
        precision: torch.dtype,
        compiled: Compiled | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self.model, self.optimizer, self.device = model, optimizer, model.device
        self.precision, self.compiled = precision, compiled
        self.parallel = None
        if comm.get_world_size() > 1:
            self.parallel = DistributedDataParallel(
                model, broadcast_buffers=False, gradient_as_bucket_view=True
            )
            self.parallel._set_ddp_runtime_logging_sample_rate(2**30)  # it cannot time a graph
        self.replayer = Replayer(self._backward, self.device, recorder) if recorder else None
        self._weight = 1.0

    def __call__(self, parts: Sequence[Batch], step: int) -> Losses:
        """Takes a step on the mean gradient of `parts`. The losses stay on the device."""
        self.optimizer.inner.zero_grad(set_to_none=self.replayer is None)
        self.model.progress.fill_(step / self.optimizer.schedule.length)
        self._weight = 1 / len(parts)
        backward: Callable[[Batch, bool], Losses] = self.replayer or self._backward
        totals = backward(parts[0], len(parts) == 1)
        for number, part in enumerate(parts[1:], 2):
            losses = backward(part, number == len(parts))
            totals = {name: totals[name] + value for name, value in losses.items()}
        self.optimizer.step(step)
        return totals

    def _backward(self, batch: Batch, is_last: bool) -> Losses:
        with ExitStack() as stack:
            if self.parallel and not is_last:
                stack.enter_context(self.parallel.no_sync())
            if self.compiled:
                stack.enter_context(self.compiled.in_place())
            with autocast(self.device, self.precision):
                losses = (self.parallel or self.model)(batch.to(self.device))
            values = torch.stack(list(losses.values())) * self._weight
            self.optimizer.scaler.scale(values.sum()).backward()
        return dict(zip(losses, values.detach(), strict=True))


@contextmanager
def training_step(cfg: CfgNode, model: LongTailRCNN, steps_left: int) -> Iterator[TrainingStep]:
    """The step for a stage. `steps_left` in the whole run decide whether compiling pays."""
    device, precision = model.device, choose_precision(cfg, model.device)
    optimizer = Optimizer(cfg.SOLVER, model.train(), precision)
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    if not (cfg.FAST_PATH and device.type == "cuda" and kernels_for(device)):
        yield TrainingStep(model, optimizer, precision)
        return

    images = steps_left * cfg.SOLVER.IMS_PER_BATCH / comm.get_world_size()
    is_long = images * (max(cfg.INPUT.MIN_SIZE_TRAIN) or 800) ** 2 * 4 / 3 > BREAK_EVEN_PIXELS
    if is_long:
        logger.info("The first steps compile the model, which takes minutes unless it is cached.")
        torch.backends.cudnn.benchmark = True
    torch.cuda.reset_peak_memory_stats()
    # Graphs cannot be recorded on the default stream, and autograd must see one stream only.
    default, stream = torch.cuda.current_stream(), torch.cuda.Stream()
    stream.wait_stream(default)
    with torch.cuda.stream(stream):
        compiled = Compiled(model) if is_long else None
        yield TrainingStep(model, optimizer, precision, compiled, CudaRecorder())
    torch.cuda.synchronize()
