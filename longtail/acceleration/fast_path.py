"""The forward and backward passes of a step, through every layer that has proved itself."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from detectron2.utils import comm
from torch import Tensor

from longtail import ops, torch_private
from longtail.acceleration.comparing import (
    Snapshot,
    describe,
    preserving,
    require_agreement,
    running_buffers,
)
from longtail.acceleration.device import autocast
from longtail.acceleration.graphs import Shape, StaticBatches
from longtail.acceleration.kernel_check import kernel_fault
from longtail.acceleration.layers import COMPILED, GRAPHS, KERNELS, Layers
from longtail.distributed import GradientBuffer
from longtail.garbage import without_gc
from longtail.modeling.interface import DetectionModel, Losses
from longtail.structures.batch import Batch

logger = logging.getLogger(__name__)

SIGHTINGS_BEFORE_CAPTURE = 2
MAX_GRAPHS = 96
# A replay runs the same kernels, but their atomic additions come in another order.
REPLAY_TOLERANCE = 0.05


class FastPath:
    """Leaves the mean gradient of a step's parts, over all processes, in the parameters."""

    def __init__(
        self,
        model: DetectionModel,
        precision: torch.dtype,
        scale_loss: Callable[[Tensor], Tensor],
        layers: Layers,
    ) -> None:
        self.model, self.precision, self.scale_loss = model, precision, scale_loss
        self.layers, self.device = layers, model.device
        needs_buffer = layers.capture or comm.get_world_size() > 1
        self.gradients = GradientBuffer(model.parameters()) if needs_buffer else None
        self.replays: dict[Shape, Callable[[], Losses]] = {}
        self._static, self._statistics = StaticBatches(self.device), running_buffers(model)
        self._sightings: Counter[Shape] = Counter()
        self._is_checked = self._communicates = False

    def check(self, parts: Sequence[Batch]) -> None:
        """Compares each layer with the one below it, once. All processes must call it together.

        It changes no weight, statistic or random number.
        """
        if self._is_checked or not self.layers.names:
            return
        self._is_checked = True
        layers, batch = self.layers, parts[0].to(self.device)
        with preserving(self.model, self.device):
            if layers.kernels:
                self._test(KERNELS, lambda: kernel_fault(self._forward, batch))
            if comm.get_world_size() > 1 and self._has_collectives(batch):
                self._communicates = True
                for name in (COMPILED, GRAPHS):
                    layers.drop(name, "the model's forward pass waits for the other processes")
            if compiled := layers.compiled:
                logger.info("Compiling the model, which takes minutes unless it is cached.")
                inputs = self._static(batch) if layers.capture else batch
                self._test(COMPILED, lambda: compiled.fault(lambda: self._forward(inputs)))
            if layers.capture:
                self._test(GRAPHS, lambda: self._capture(batch, len(parts)))
        self._free_dropped_graphs()
        if layers.names:
            logger.info(f"Checked against the plain forms, and in use: {', '.join(layers.names)}.")

    def __call__(self, parts: Sequence[Batch]) -> Losses:
        """The mean losses of this process's `parts`, on the device."""
        self.check(parts)
        self._capture_new_shapes(parts)
        self._free_dropped_graphs()
        losses = self._accumulate_or_fall_back(parts)
        if self.gradients:
            self.gradients.sum_over_processes()
        return losses

    def close(self) -> None:
        """Frees the graphs now. NCCL's teardown would wait for them, and their pool is large."""
        self.layers.capture = None
        self._free_dropped_graphs()

    def _test(self, name: str, find_fault: Callable[[], str | None]) -> None:
        self._drop_on_fault(name, find_fault)
        self.layers.agree()

    def _drop_on_fault(self, name: str, find_fault: Callable[[], str | None]) -> None:
        try:
            with ops.use_kernels(self.layers.kernels):
                fault = find_fault()
        except Exception as error:
            fault = describe(error)
        self.layers.drop(name, fault)

    def _has_collectives(self, batch: Batch) -> bool:
        with ops.use_kernels(self.layers.kernels):
            operators = torch_private.operators_called(lambda: self._forward(batch))
        return any("c10d" in name for name in operators)

    def _accumulate_or_fall_back(self, parts: Sequence[Batch]) -> Losses:
        """A layer may still fail on a later batch. The step then starts again without it."""
        while self.layers.names and not self._communicates:
            snapshot = Snapshot(self._statistics, self.device)
            try:
                return self._accumulate(parts)
            except Exception as error:
                top = self.layers.names[-1]
                if isinstance(error, torch.OutOfMemoryError) and top != GRAPHS:
                    raise  # the other layers save memory
                self.layers.drop(top, describe(error))
            snapshot.restore()
            self._free_dropped_graphs()
        return self._accumulate(parts)

    def _accumulate(self, parts: Sequence[Batch]) -> Losses:
        if self.gradients:
            self.gradients.zero()
        else:
            self.model.zero_grad()
        totals: Losses = {}
        for part in parts:
            inputs = self._static(part) if self.layers.capture else part.to(self.device)
            replay = self.replays.get(Shape.of(part))
            losses = replay() if replay else self._backward(inputs, len(parts))
            totals = {name: totals[name] + x if totals else x for name, x in losses.items()}
        return totals

    def _forward(self, batch: Batch) -> Losses:
        with autocast(self.device, self.precision):
            return self.model.losses(batch)

    def _backward(self, batch: Batch, num_parts: int) -> Losses:
        compiled = self.layers.compiled
        with (
            ops.use_kernels(self.layers.kernels),
            compiled.in_place() if compiled else nullcontext(),
        ):
            losses = self._forward(batch)
            values = torch.stack(list(losses.values())) * (1 / num_parts)
            self.scale_loss(values.sum() / comm.get_world_size()).backward()
        return dict(zip(losses, values.detach(), strict=True))

    def _capture_new_shapes(self, parts: Sequence[Batch]) -> None:
        for part in parts:
            shape = Shape.of(part)
            self._sightings[shape] += 1
            is_due = self._sightings[shape] > SIGHTINGS_BEFORE_CAPTURE and shape not in self.replays
            if is_due and self.layers.capture and len(self.replays) < MAX_GRAPHS:
                self._drop_on_fault(GRAPHS, partial(self._capture, part, len(parts)))

    def _capture(self, batch: Batch, num_parts: int) -> None:
        """Keeps a graph for the batch's shape if, on other data, it agrees with a plain pass."""
        assert self.layers.capture
        other = _scrambled(batch.to(self.device))
        expected = self._outcome(partial(self._backward, self._static(other), num_parts))
        with preserving(self.model, self.device), without_gc():
            replay = self.layers.capture(partial(self._backward, self._static(batch), num_parts))
        self._static(other)
        require_agreement(
            self._outcome(replay), expected, dict.fromkeys(expected, REPLAY_TOLERANCE)
        )
        self.replays[Shape.of(batch)] = replay

    def _outcome(self, backward: Callable[[], Losses]) -> dict[str, Tensor]:
        assert self.gradients
        self.gradients.zero()
        with preserving(self.model, self.device) as snapshot:
            outcome = backward() | snapshot.changes()
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                outcome[f"the gradient of {name}"] = parameter.grad.clone()
        return outcome

    def _free_dropped_graphs(self) -> None:
        if self.replays and not self.layers.capture:
            self.replays.clear()
            torch.cuda.empty_cache()


def _scrambled(batch: Batch) -> Batch:
    """Other data in the same shape, which shows up any value that a graph has frozen."""
    reversed_batch = batch.select(
        torch.arange(len(batch.images), device=batch.images.device).flip(0)
    )
    return reversed_batch._replace(images=reversed_batch.images.flip(-1))
