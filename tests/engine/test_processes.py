"""Runs as real processes: killed, signalled, competing for a folder, and distributed."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
import torch
from helpers import ROOT, assert_same_weights, read_json, run_smoke, smoke_arguments

from longtail.checkpoint import run_folder
from longtail.engine.launch import _free_port

pytestmark = pytest.mark.usefixtures("no_report")
KILLS = int(os.environ.get("LONGTAIL_KILLS", 4))
LONG = {"SOLVER.MAX_ITER": 40, "DATALOADER.NUM_WORKERS": 1}


@pytest.fixture
def start():
    """Starts Python in a process group of its own, which ends with the test."""
    started = []

    def start(*arguments):
        command = [sys.executable, *map(str, arguments)]
        started.append(
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
        )
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def wait_for(process, text):
    assert any(text in line for line in process.stderr), f"it never said {text!r}"


def finish(process):
    log = process.communicate(timeout=120)[1]
    assert process.returncode == 0, log


TRAIN = ROOT / "train_net.py"


def test_kills_at_random_moments(shapes, tmp_path, start):
    """LONGTAIL_KILLS=30 is the long form."""
    settings, rng, stages = LONG | {"SOLVER.MAX_ITER": 4 * KILLS}, random.Random(0), set()
    began = time.monotonic()
    whole = run_smoke(shapes, tmp_path / "whole", settings)
    share = (time.monotonic() - began) / KILLS
    for _ in range(KILLS):
        process = start(TRAIN, *smoke_arguments(shapes, tmp_path / "killed", settings, "--resume"))
        wait_for(process, "Training on")
        time.sleep(rng.uniform(0.3, 1.7) * share + 0.2)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        stages.add(len(list(tmp_path.glob("killed/*/metrics.json"))))
    print("stages begun at the kills:", stages)
    finish(start(TRAIN, *smoke_arguments(shapes, tmp_path / "killed", settings, "--resume")))
    assert_same_weights(tmp_path / "killed", whole)


def test_sigterm_and_ctrl_c_save_and_exit(shapes, tmp_path, start):
    settings = LONG | {"SOLVER.CHECKPOINT_PERIOD": 1000}
    for number, stage in ((signal.SIGTERM, "base"), (signal.SIGINT, "mosaic")):
        process = start(TRAIN, *smoke_arguments(shapes, tmp_path / "stopped", settings, "--resume"))
        wait_for(process, f"{stage} 1/40")
        os.killpg(process.pid, number)  # the loader's worker gets it too
        log = process.communicate(timeout=30)[1]
        assert process.returncode == 128 + number and "Stopped and saved" in log
        assert "Traceback" not in log and any(tmp_path.glob(f"stopped/{stage}/model_0*.pth"))
    run_smoke(shapes, tmp_path / "stopped", settings, "--resume")
    assert_same_weights(tmp_path / "stopped", run_smoke(shapes, tmp_path / "whole", settings))


def test_two_runs_cannot_share_a_folder(shapes, tmp_path, start):
    with run_folder.writing_to(tmp_path):
        process = start(TRAIN, *smoke_arguments(shapes, tmp_path, None, "--resume"))
        assert process.communicate()[1] == f"Error: Another run is using OUTPUT_DIR {tmp_path}.\n"


def test_checking_and_scoring_never_import_torch(smoke_run, shapes):
    code = "import sys, longtail.cli; longtail.cli.main(); assert 'torch' not in sys.modules"
    for arguments in (
        ["check", shapes / "val.json"],
        ["score", shapes / "val.json", smoke_run / "base" / "predictions_val.json"],
    ):
        subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True)


RANKS = ROOT / "tests" / "engine" / "each_rank.py"
DISTRIBUTED = {
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.ACCUMULATE": 2,
    "SOLVER.MAX_ITER": 12,
    "TEST.IMS_PER_BATCH": 3,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0,
    "MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME": "Seesaw",
    "STAGES.mosaic.INPUT.MOSAIC.BOXES": "relabelled",
    "PSEUDO_LABELS.THRESHOLD": 0,
    "STAGES.scenes.MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME": "EQLv2",
}


def assert_ranks_agree(run):
    for stage, state in (("base", "seen"), ("mosaic", "seen"), ("scenes", "gradients")):
        first, second = (torch.load(run / stage / f"rank{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, atol=0, rtol=0)
        assert first[f"roi_heads.box_predictor.classification.{state}"].any()
        found = read_json(run / stage / "predictions_val.json")
        assert len(Counter(r["image_id"] for r in found)) == 8
        assert max(Counter(r["image_id"] for r in found).values()) == 10


def test_two_processes_on_one_machine_on_two_and_under_torchrun(
    shapes, tmp_path, start, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

    def arguments(name, *flags):
        return [RANKS, *smoke_arguments(shapes, tmp_path / name, DISTRIBUTED, "--resume", *flags)]

    finish(start(*arguments("one", "--num-gpus", 2)))
    assert_ranks_agree(tmp_path / "one")

    def two_machines():
        flags = ["--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{_free_port()}"]
        return [start(*arguments("two", *flags, "--machine-rank", rank)) for rank in (0, 1)]

    first, second = two_machines()
    wait_for(first, "mosaic 1/12")
    os.killpg(second.pid, signal.SIGKILL)
    assert first.wait(60) != 0  # a dead rank ends the job
    first, second = two_machines()
    wait_for(first, "scenes 1/12")
    os.killpg(first.pid, signal.SIGKILL)
    assert second.wait(60) != 0
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        _free_port(),
    ]
    finish(start(*torchrun, *arguments("two")))
    assert_ranks_agree(tmp_path / "two")
    assert_same_weights(tmp_path / "two", tmp_path / "one")

    longer = DISTRIBUTED | {"STAGES.scenes.SOLVER.MAX_ITER": 13}
    run_smoke(shapes, tmp_path / "two", longer, "--resume")  # with another number of processes
    assert torch.load(tmp_path / "two" / "model_final.pth")["step"] == 13
