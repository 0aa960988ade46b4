"""The layers of the fast path, where they work. A CPU stands in for the GPU."""

import copy
import gc
import os
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
from helpers import CAB, ROOT, batch_of, enliven, make_step, tiny_config

from longtail import ops
from longtail.acceleration import fast_path, graphs
from longtail.acceleration.compiling import CompiledRegions
from longtail.acceleration.layers import COMPILED, GRAPHS, KERNELS, Layers
from longtail.engine.step import training_step
from longtail.modeling import LongTailRCNN

SEESAW = {"MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME": "Seesaw"}


@pytest.fixture
def fixed_shapes(monkeypatch):
    for module in (ops.pyramid, ops.mask_targets):
        monkeypatch.setattr(module, "in_use", lambda mask: torch.arange(mask.numel()))


def test_replay_sees_each_new_batch_through_the_buffers_it_captured(monkeypatch):
    """The stand-in for a graph is the captured closure, which holds its first batch's tensors."""
    monkeypatch.setattr(fast_path, "SIGHTINGS_BEFORE_CAPTURE", 1)
    monkeypatch.setattr(graphs, "CANVAS_MULTIPLE", 32)
    monkeypatch.setattr(graphs, "MIN_OBJECTS", 16)
    monkeypatch.setattr(
        torch, "rand", lambda shape, device: torch.arange(shape[1]).expand(shape) * 0.618 % 1
    )
    cfg = tiny_config(CAB | SEESAW)
    model = enliven(LongTailRCNN(cfg))
    plain = make_step(copy.deepcopy(model), cfg)
    replayed = make_step(model, cfg, capture=lambda function: function)
    shapes = [(64, 90, 9), (90, 64, 2), (60, 96, 1), (64, 90, 0), (96, 50, 40), (90, 64, 5)]
    for number, shape in enumerate(shapes * 2):
        batch = batch_of(shape, (40, 40, 3), seed=number)
        # Only the Triton form can do without these two, which a graph would freeze.
        batch = batch._replace(outlines=batch.outlines._replace(max_edges=14, max_polygons=2))
        torch.testing.assert_close(replayed([batch] * 2, number), plain([batch] * 2, number))
    assert len(replayed.fast_path.replays) == 3  # landscape, portrait, portrait with 40 objects
    torch.testing.assert_close(model.state_dict(), plain.model.state_dict())


def test_compiled_regions_are_whole_and_serve_every_shape(fixed_shapes, monkeypatch):
    cfg = tiny_config(CAB | SEESAW)
    model = enliven(LongTailRCNN(cfg)).to(memory_format=torch.channels_last)
    plain = make_step(copy.deepcopy(model), cfg)
    backend = "inductor" if shutil.which("g++") else "aot_eager"
    compiled = make_step(model, cfg, compiled=CompiledRegions(model, backend))
    # Where no checked form fits, a region runs plainly. Here that is an error.
    set_stance = torch.compiler.set_stance
    monkeypatch.setattr(torch.compiler, "set_stance", lambda _: set_stance("fail_on_recompile"))
    torch._dynamo.utils.counters.clear()
    for number, size in enumerate([(128, 192), (256, 128), (192, 192)]):
        batch, losses = batch_of((*size, 3 + number), (90, 70, 1)), []
        for step in (compiled, plain):
            torch.manual_seed(number)
            losses.append(step([batch], number))
        torch.testing.assert_close(*losses)
    assert compiled.fast_path.layers.names == [COMPILED]
    frames, breaks = (torch._dynamo.utils.counters[name] for name in ("frames", "graph_break"))
    assert frames["ok"] == frames["total"] > 7 and not breaks
    assert "normalize" not in vars(model)


def test_the_check_passes_the_kernels_and_changes_nothing():
    pytest.importorskip("triton")
    cfg = tiny_config(SEESAW | {"MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 4, "MODEL.FPN.NORM": "BN"})
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = enliven(LongTailRCNN(cfg)).to(device)
    step = make_step(model, cfg, kernels=True, capture=lambda function: function)
    before, random_state = copy.deepcopy(dict(model.named_buffers())), torch.get_rng_state()
    weights = copy.deepcopy(model.state_dict())
    step.fast_path.check([batch_of((64, 64, 2), (40, 64, 1))])
    assert step.fast_path.layers.names == [KERNELS, GRAPHS]
    torch.testing.assert_close(dict(model.named_buffers()), before, atol=0, rtol=0)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert torch.get_rng_state().equal(random_state)


def test_graphs_are_freed_with_their_stage_and_nothing_is_collected_in_a_capture(monkeypatch):
    replays, collecting = [], []

    def capture(function):
        collecting.append(gc.isenabled())
        replays.append(weakref.ref(function))
        return function

    monkeypatch.setattr("longtail.engine.step.choose_layers", lambda *_: Layers(capture=capture))
    cfg = tiny_config({"MODEL.MASK_ON": False})
    with training_step(cfg, LongTailRCNN(cfg), 1) as step:
        step([batch_of((64, 64, 2))], 0)
        assert collecting == [False] and gc.isenabled() and replays[0]()
        gc.disable()
    try:
        assert replays[0]() is None  # though `step` is still alive
    finally:
        gc.enable()


def test_two_ranks_with_different_shapes_make_the_same_collectives_and_none_in_a_capture():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    script = ROOT / "tests" / "acceleration" / "two_ranks.py"
    done = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and done.stdout.count("passed") == 2, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("steps_left", [1, 10**9], ids=["graphs", "compiled graphs"])
def test_the_fast_path_follows_the_plain_one(steps_left):
    settings = CAB | {"MODEL.DEVICE": "cuda", "SOLVER.AMP.ENABLED": False, "SOLVER.MAX_ITER": 40}
    first, curves = enliven(LongTailRCNN(tiny_config(settings))).cuda(), []
    for fast in (True, False):
        cfg, curve = tiny_config(settings | {"FAST_PATH": fast}), []
        with training_step(cfg, copy.deepcopy(first), steps_left) as step:
            for number in range(40):
                size = (128, 192) if number % 2 else (192, 128)
                parts = [batch_of((*size, 4), (90, 70, 2), seed=number + part) for part in (0, 99)]
                curve.append(sum(step(parts, number).values()).item())
            assert len(step.fast_path.replays) == 2 * fast and not step.fast_path.layers.faults
        curves.append(sum(curve[20:]) / 20)
    assert curves[0] == pytest.approx(curves[1], rel=0.1)  # they draw different samples
