"""Preparing batches in worker processes."""

import multiprocessing
import os
import signal
import time
from contextlib import closing

import pytest
import torch

from longtail.data.workers import WorkerDied, load_ahead
from longtail.errors import UserError

CPU = torch.device("cpu")


def growing(index):
    """Larger each time, with tensors that are strided, empty and of several types."""
    values = torch.arange(6 * index**2).reshape(2, -1)
    return {"index": index, "tensors": [values.T, values > 7, torch.tensor(index / 3)]}


@pytest.mark.parametrize("workers", [0, 2])
def test_items_arrive_in_order_and_outlive_the_shared_buffer(workers):
    indices = range(0, 20, 2)
    items = list(load_ahead(growing, indices, workers, CPU))
    torch.testing.assert_close(items, [growing(index) for index in indices], atol=0, rtol=0)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "out of memory"), (signal.SIGUSR1, "crashed")]
)
def test_a_dead_worker_is_reported_only_when_a_batch_is_asked_for(number, cause):
    with closing(load_ahead(lambda _: os.getpid(), range(100), 2, CPU)) as loader:
        os.kill(next(loader), number)
        time.sleep(0.2)  # a training step, which must not be interrupted
        with pytest.raises(WorkerDied, match=f"killed by {number.name}.*{cause}"):
            list(loader)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [(UserError("a.jpg"), UserError, "^a.jpg$"), (KeyError("k"), RuntimeError, "KeyError: 'k'")],
)
def test_an_error_is_raised_in_its_turn(error, kind, text):
    def make(index):
        if index == 3:
            raise error
        return index

    loader = load_ahead(make, range(9), 2, CPU)
    assert [next(loader) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(kind, match=text):
        next(loader)


def test_closing_early_lets_the_workers_exit_by_themselves():
    with closing(load_ahead(growing, range(100), 2, CPU)) as loader:
        next(loader)
        workers = multiprocessing.active_children()
    assert {worker.exitcode for worker in workers} == {0}


def test_full_shared_memory_is_named(monkeypatch):
    def full(_):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    with pytest.raises(WorkerDied, match="Enlarge /dev/shm"):
        list(load_ahead(growing, range(1, 3), 1, CPU))
