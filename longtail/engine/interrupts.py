"""Stopping at the end of a step when asked to, and not in the middle of one."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from detectron2.utils import comm


class Interrupted(Exception):
    """The run was stopped by a signal, and has been saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number


class StopRequest:
    signal_number = 0

    def agreed(self, device: torch.device) -> int:
        """The signal that any process has had, or 0. All processes must ask at the same step."""
        if comm.get_world_size() == 1:
            return self.signal_number
        number = torch.tensor(self.signal_number, device=device)
        dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)


@contextmanager
def deferring_signals() -> Iterator[StopRequest]:
    """Notes SIGTERM and Ctrl-C instead of dying of them."""
    request = StopRequest()

    def note(number: int, _: object) -> None:
        request.signal_number = number

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
