"""Stopping between two steps when asked to, in all processes together."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from detectron2.utils import comm

from longtail.errors import UserError


class Interrupted(Exception):
    """The run was stopped by a signal, and has been saved."""

    def __init__(self, signal_number: int) -> None:
        name = signal.Signals(signal_number).name
        super().__init__(f"The run was stopped by {name}. It is saved, and can be resumed.")
        self.exit_code = 128 + signal_number


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        self.error: UserError | None = None
        # On the host, so that asking before every step never waits for a GPU.
        self._group = dist.new_group(backend="gloo") if comm.get_world_size() > 1 else None

    def agreed(self) -> Exception | None:
        """What to stop with, if any process has cause. All must ask at the same step."""
        causes = torch.tensor([self.signal_number, self.error is not None])
        if self._group is not None:
            dist.all_reduce(causes, dist.ReduceOp.MAX, self._group)
        signal_number, has_failed = causes.tolist()
        if signal_number:
            return Interrupted(signal_number)
        if has_failed:
            return UserError(next(filter(None, comm.all_gather(str(self.error or "")))))
        return None


@contextmanager
def deferring_signals() -> Iterator[StopRequest]:
    """Notes SIGTERM and Ctrl-C instead of dying of them. Only the main thread gets signals."""
    request = StopRequest()

    def note(number: int, _: object) -> None:
        request.signal_number = number

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
