"""Preparing batches ahead of their use, in worker processes.

torch's DataLoader reports a dead worker from a signal handler, which can interrupt a training step
and leave nothing to save. It also maps new shared memory for every batch. Here each worker has
its own pipe, whose closing shows that it died, and one shared buffer that it reuses.
"""

import io
import multiprocessing
import os
import pickle
import signal
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import cv2
import numpy as np
import torch
from torch import Tensor

from longtail.errors import UserError

T = TypeVar("T")

_SECONDS_TO_FINISH = 5
_LIKELY_CAUSES: dict[int, str] = {
    signal.SIGKILL: "The job probably ran out of memory: lower DATALOADER.NUM_WORKERS.",
    signal.SIGBUS: "Shared memory (/dev/shm) is probably full: enlarge it.",
    signal.SIGALRM: "It had been sent SIGTERM a minute before.",
}


class WorkerDied(UserError):
    """A worker process ended before its work was done. Raised only when a batch is asked for."""


def load_ahead(
    make: Callable[[int], T], indices: range, workers: int, device: torch.device
) -> Generator[T, None, None]:
    """`make(index)` for each index in order, prepared by up to `workers` processes.

    If `device` is a GPU, the workers' tensors arrive in pinned memory.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = min(workers, cores or 1, len(indices))
    if not count:
        yield from map(make, indices)
        return

    pool: list[_Worker] = []
    receiver, pin = ThreadPoolExecutor(1), device.type == "cuda"
    try:
        for number in range(count):
            pool.append(_Worker(make, indices[number::count], pool))
        if pin:  # or the thread would pin through the first GPU
            gpu = torch.cuda.current_device() if device.index is None else device.index
            receiver.submit(torch.cuda.set_device, gpu).result()
        pending = receiver.submit(pool[0].receive, pin)
        for following in range(1, len(indices) + 1):
            item = pending.result()
            if following < len(indices):
                pending = receiver.submit(pool[following % count].receive, pin)
            yield item
    finally:
        _stop(pool)
        receiver.shutdown()
        for worker in pool:
            worker.pipe.close()


class _Worker:
    """The main process's side of a worker. It sends True when the buffer is free, False to stop."""

    def __init__(
        self, make: Callable[[int], Any], indices: range, others: Sequence["_Worker"]
    ) -> None:
        self.pipe, far_end = multiprocessing.Pipe()
        inherited = [worker.pipe for worker in (*others, self)]
        self.process = multiprocessing.Process(
            target=_work, args=(make, indices, far_end, inherited), daemon=True
        )
        self.process.start()
        far_end.close()
        self.buffer = np.empty(0, np.uint8)
        self.tell(True)

    def tell(self, go_on: bool) -> None:
        with suppress(OSError):  # `receive` reports a dead worker
            self.pipe.send(go_on)

    def receive(self, pin: bool) -> Any:
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(_SECONDS_TO_FINISH)
            if self.process.exitcode is None:
                raise
            raise self._death(self.process.exitcode) from None
        if isinstance(message, Exception):
            raise message
        pickled, new_buffer = message
        if new_buffer is not None:
            self.buffer = new_buffer.numpy()

        item = _Unpickler(pickled, self.buffer, pin).load()
        self.tell(True)
        return item

    def _death(self, code: int) -> WorkerDied:
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        cause = _LIKELY_CAUSES.get(-code, "An image decoder or a transform probably crashed.")
        return WorkerDied(f"A data loader worker (process {self.process.pid}) {how}. {cause}")


def _stop(pool: Sequence[_Worker]) -> None:
    """Lets the workers finish the item in hand, which may be a file that they are writing."""
    for worker in pool:
        worker.tell(False)
    deadline = time.monotonic() + _SECONDS_TO_FINISH
    for worker in pool:
        worker.process.join(max(deadline - time.monotonic(), 0))
        worker.process.kill()
        worker.process.join()


def _work(
    make: Callable[[int], Any], indices: range, pipe: Connection, inherited: Sequence[Connection]
) -> None:
    # A terminal or a scheduler signals every process, and the trainer needs time to save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(60))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for end in inherited:  # so that the pipes close if the main process dies
        end.close()
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    sender = _Sender()
    with suppress(EOFError, ConnectionError):
        for index in indices:
            message: Any
            try:
                message = sender.pack(make(index))
            except UserError as error:
                message = error
            except Exception:
                message = RuntimeError(f"A data loader worker failed:\n{traceback.format_exc()}")
            if not pipe.recv() or pipe.poll():  # a second message can only say to stop
                return
            sender.fill_buffer()
            pipe.send(message)
        while pipe.recv():  # the main process gets a new buffer's handle from this one
            pass


class _Sender:
    """Pickles an item without its tensors, which go into the shared buffer once that is free."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._waiting: list[tuple[int, Tensor]] = []

    def pack(self, item: Any) -> tuple[bytes, Tensor | None]:
        """The pickle, and the buffer if it had to be replaced by a larger one."""
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(item)
        size = pickler.size
        must_grow = size > len(self._buffer)
        if must_grow:
            self._buffer = _shared_buffer(size + size // 4)
        self._waiting = pickler.tensors
        return file.getvalue(), self._buffer if must_grow else None

    def fill_buffer(self) -> None:
        for start, tensor in self._waiting:
            self._buffer.numpy()[start : start + tensor.nbytes] = _bytes_of(tensor.contiguous())
        self._waiting = []


class _Pickler(pickle.Pickler):
    """Writes each tensor's place in the buffer instead of its values."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[tuple[int, Tensor]] = []
        self.size = 0

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        start, self.size = self.size, self.size + value.nbytes
        self.tensors.append((start, value))
        return start, tuple(value.shape), value.dtype


class _Unpickler(pickle.Unpickler):
    """Copies each tensor out of the buffer."""

    def __init__(self, pickled: bytes, buffer: np.ndarray, pin: bool) -> None:
        super().__init__(io.BytesIO(pickled))
        self.buffer, self.pin = buffer, pin

    def persistent_load(self, place: Any) -> Tensor:
        start, shape, dtype = place
        if self.pin:
            tensor = torch.empty(shape, dtype=dtype, pin_memory=True)
        else:  # NumPy asks for huge pages, which are faster to fill
            tensor = torch.from_numpy(np.empty(shape, torch.empty(0, dtype=dtype).numpy().dtype))
        _bytes_of(tensor)[:] = self.buffer[start : start + tensor.nbytes]
        return tensor


def _shared_buffer(size: int) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8).share_memory_()
    except RuntimeError as error:
        raise WorkerDied(
            f"A data loader worker could not get {size / 2**20:,.0f} MiB of shared memory. Enlarge "
            "/dev/shm (--shm-size in Docker), or lower DATALOADER.NUM_WORKERS."
        ) from error


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.numpy().reshape(-1).view(np.uint8)
