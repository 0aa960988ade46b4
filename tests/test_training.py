"""Training from Python."""

import logging
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from detectron2.utils.events import EventWriter, get_event_storage
from helpers import assert_same_weights, read_json, smoke_arguments

import longtail
from longtail.data.loader import TrainingBatches
from longtail.engine.interrupts import Interrupted
from longtail.errors import UserError

pytestmark = pytest.mark.usefixtures("no_report")


class Recorder(EventWriter):
    """The writer of docs/extending.md, with a list in place of Weights & Biases."""

    def __init__(self):
        self.rows, self.is_closed = [], False

    def write(self):
        storage = get_event_storage()
        now = {name: value for name, (value, at) in storage.latest().items() if at == storage.iter}
        self.rows.append((storage.iter, now))

    def close(self):
        self.is_closed = True


def settings(shapes, folder):
    pairs = smoke_arguments(shapes, folder)[2:]
    return dict(zip(pairs[::2], pairs[1::2], strict=True))


def test_it_gives_the_commands_run_and_feeds_writers(shapes, smoke_run, tmp_path):
    handlers, recorder = list(logging.getLogger("longtail").handlers), Recorder()
    run = longtail.train("smoke", settings(shapes, tmp_path), writers=[recorder])
    assert run.folder == tmp_path and run.results == read_json(smoke_run / "results.json")
    assert_same_weights(run.folder, smoke_run)
    steps = [step for step, _ in recorder.rows]
    assert steps == sorted(steps) and steps[-1] == 17 and recorder.is_closed
    assert "loss_cls" in recorder.rows[0][1] and "bbox/AP" in recorder.rows[-1][1]
    assert logging.getLogger("longtail").handlers == handlers

    with pytest.raises(UserError, match="holds a run"):
        longtail.train("smoke", settings(shapes, tmp_path))
    with pytest.raises(UserError, match=r"SOLVER\.BASE_LR"):
        longtail.train("smoke", {"SOLVER.BASE_LR": -1})
    assert longtail.train(tmp_path, resume=True) == run


def test_ctrl_c_saves_and_raises_and_another_thread_can_resume(shapes, smoke_run, tmp_path):
    class Stopper(Recorder):
        def write(self):
            signal.raise_signal(signal.SIGINT)

    cfg = longtail.config.load_config("smoke")
    with pytest.raises(Interrupted, match="SIGINT"):
        longtail.train(cfg, settings(shapes, tmp_path), writers=[Stopper()])
    assert (tmp_path / "base" / "model_0000001.pth").exists()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(longtail.train, cfg, settings(shapes, tmp_path), resume=True).result()
    assert_same_weights(tmp_path, smoke_run)


def test_a_dead_worker_costs_no_step(shapes, smoke_run, tmp_path, monkeypatch):
    load = TrainingBatches.__call__
    dying = settings(shapes, tmp_path) | {"DATALOADER.NUM_WORKERS": 1}
    with monkeypatch.context() as patch, pytest.raises(UserError, match="worker"):
        patch.setattr(
            TrainingBatches,
            "__call__",
            lambda self, step: (
                signal.raise_signal(signal.SIGKILL) if step == 5 else load(self, step)
            ),
        )
        longtail.train("smoke", dying | {"SOLVER.CHECKPOINT_PERIOD": 100})
    assert any(tmp_path.glob("base/model_000000[1-5].pth"))
    assert_same_weights(longtail.train("smoke", dying, resume=True).folder, smoke_run)
