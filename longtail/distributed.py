"""What processes exchange in training. All of it happens between steps' passes, never in them.

So each process is free to replay a CUDA graph, or not, whatever the others do.
"""

from collections.abc import Iterable
from itertools import accumulate
from typing import TypeVar

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import Tensor, nn

T = TypeVar("T")

_ALIGNMENT = 64  # fused optimisers are slower on unaligned tensors


def summed_over_processes(value: Tensor) -> Tensor:
    if comm.get_world_size() > 1:
        dist.all_reduce(value)
    return value


def from_all_processes(items: list[T]) -> list[T]:
    return [item for own in comm.all_gather(items) for item in own]


class GradientBuffer:
    """Makes all gradients views of one tensor, which stays at its address.

    A graph can then add to them, and one collective sums them over all processes.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        lengths = (-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in trained)
        *starts, total = accumulate(lengths, initial=0)
        self.flat = trained[0].new_zeros(total)
        for parameter, start in zip(trained, starts, strict=True):
            parameter.grad = self.flat.as_strided(parameter.shape, parameter.stride(), start)

    def zero(self) -> None:
        self.flat.zero_()

    def sum_over_processes(self) -> None:
        summed_over_processes(self.flat)


class RunningStatistics:
    """The buffers that each process updates from its own images, and that must stay equal.

    A module names its own in `summed_buffers` if they count, or `averaged_buffers` if they average.
    """

    def __init__(self, model: nn.Module) -> None:
        weights = {"summed_buffers": 1.0, "averaged_buffers": 1 / comm.get_world_size()}
        self._buffers = [
            (module.get_buffer(name), weight)
            for module in model.modules()
            for kind, weight in weights.items()
            for name in getattr(module, kind, ())
        ]
        self._shared = [buffer.double().flatten().clone() for buffer, _ in self._buffers]

    def merge(self) -> None:
        """Gives every process the changes that all have made since the last call."""
        if comm.get_world_size() == 1:
            return
        for (buffer, weight), shared in zip(self._buffers, self._shared, strict=True):
            shared += summed_over_processes((buffer.flatten() - shared) * weight)
            buffer.copy_(shared.view_as(buffer))
            shared.copy_(buffer.flatten())  # rounded as the buffer is


@torch.no_grad()
def copy_parameters_from_first_process(model: nn.Module) -> None:
    if comm.get_world_size() > 1:
        for parameter in model.parameters():
            first = parameter.contiguous()
            dist.broadcast(first, 0)
            parameter.copy_(first)
