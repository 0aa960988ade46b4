"""One training step."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from longtail.batch import Batch
from longtail.engine.device import autocast
from longtail.engine.optimizer import Optimizer
from longtail.modeling import LongTailRCNN


class TrainingStep:
    def __init__(self, model: LongTailRCNN, optimizer: Optimizer, precision: torch.dtype) -> None:
        self.device, self.optimizer, self.precision = model.device, optimizer, precision
        self.model: nn.Module = model
        if comm.get_world_size() > 1:
            self.model = DistributedDataParallel(
                model, broadcast_buffers=False, gradient_as_bucket_view=True
            )

    def __call__(self, parts: Sequence[Batch], step: int) -> dict[str, Tensor]:
        """Takes a step on the mean gradient of `parts`. The losses stay on the device."""
        self.optimizer.inner.zero_grad()
        totals: dict[str, Tensor] = {}
        for number, part in enumerate(parts, 1):
            losses = self._backward(part.to(self.device), 1 / len(parts), number == len(parts))
            totals = {name: totals.get(name, 0) + value for name, value in losses.items()}
        self.optimizer.step(step)
        return totals

    def _backward(self, batch: Batch, weight: float, is_last: bool) -> dict[str, Tensor]:
        waits = isinstance(self.model, DistributedDataParallel) and not is_last
        with self.model.no_sync() if waits else nullcontext():  # type: ignore[operator]
            with autocast(self.device, self.precision):
                losses = self.model(batch)
            total = torch.stack(list(losses.values())).sum() * weight
            self.optimizer.scaler.scale(total).backward()
        return {name: value.detach() * weight for name, value in losses.items()}
