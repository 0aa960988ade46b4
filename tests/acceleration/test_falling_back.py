"""A layer that fails or gives wrong numbers costs a run its speed, and nothing else."""

import itertools
import subprocess

import pytest
import torch
from helpers import assert_same_weights, plain_kernels, read_json, run_smoke, tiny_config
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from longtail.acceleration.compiling import CompiledRegions
from longtail.acceleration.device import choose_device
from longtail.acceleration.layers import Layers
from longtail.errors import UserError
from longtail.ops.gradients import scale_gradient

pytestmark = pytest.mark.usefixtures("no_report")
SHORT = {
    "STAGES": {},
    "SOLVER.MAX_ITER": 3,
    "SOLVER.AMP.ENABLED": False,
    "MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME": "Seesaw",
}


@pytest.fixture(scope="module")
def plain_run(shapes, tmp_path_factory):
    return run_smoke(shapes, tmp_path_factory.mktemp("plain"), SHORT)


@pytest.fixture
def run_with(shapes, tmp_path, plain_run, monkeypatch):
    """Runs with the layers that `choose(model)` gives, and returns the log."""

    def run(choose):
        for module in ("engine.step", "inference.batched"):
            monkeypatch.setattr(
                f"longtail.{module}.choose_layers", lambda cfg, model, steps_left: choose(model)
            )
        assert_same_weights(run_smoke(shapes, tmp_path, SHORT), plain_run)
        return (tmp_path / "log.txt").read_text()

    return run


@pytest.fixture
def kernels(monkeypatch):
    module = pytest.importorskip("longtail.ops.kernels")
    for name, form in vars(plain_kernels()).items():
        monkeypatch.setattr(module, name, form)
    return module


def fail(*_):
    raise RuntimeError("out of shared memory")


def test_a_kernel_that_does_not_build(run_with, kernels, plain_run, tmp_path):
    kernels.nms = fail
    log = run_with(lambda _: Layers(kernels=True, capture=fail))
    assert log.count("without Triton kernels, which is slower: nms: RuntimeError: out of") == 2
    assert "without CUDA graphs, which is slower: they need the Triton kernels" in log
    name = "train/predictions_val.json"  # the second message was inference's
    assert read_json(tmp_path / name) == read_json(plain_run / name)


def test_a_kernel_with_a_wrong_result(run_with, kernels):
    right = kernels.rasterize
    kernels.rasterize = lambda *arguments: right(*arguments).flip(1)
    assert "rasterize: output 0 differs" in run_with(lambda _: Layers(kernels=True))


def test_a_kernel_with_a_wrong_gradient(run_with, kernels):
    right = kernels.read_pyramid
    kernels.read_pyramid = lambda *arguments: [scale_gradient(x, 1.1) for x in right(*arguments)]
    log = run_with(lambda _: Layers(kernels=True))
    assert "read_pyramid: the gradient of input 0 differs from the plain form's by 10.0%" in log


def test_a_kernel_that_fails_in_a_later_steps_backward_pass(run_with, kernels):
    right, calls = kernels.read_pyramid, itertools.count()

    def read_pyramid(*arguments):
        pooled = right(*arguments)
        if next(calls) == 2:  # after the check and the first step
            pooled[0].register_hook(fail)
        return pooled

    kernels.read_pyramid = read_pyramid
    log = run_with(lambda _: Layers(kernels=True))
    assert log.index("in use: Triton kernels") < log.index("without Triton kernels")


def halved(graph, _):
    def run(*arguments):
        return [x / 2 if torch.is_tensor(x) else x for x in graph(*arguments)]

    return make_boxed_func(run)


@pytest.mark.parametrize(
    ("compile_backward", "reason"), [(fail, "out of shared memory"), (halved, "by 50.0%")]
)
def test_a_compiled_backward_pass(run_with, compile_backward, reason):
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=compile_backward
    )
    log = run_with(lambda model: Layers(compiled=CompiledRegions(model, backend)))
    assert "without compiled regions, which is slower: backbone.bottom_up.res3.0" in log
    assert reason in log


def runs_out_of_memory(function):
    function()
    raise torch.OutOfMemoryError("no room for the pool")


def freezes_its_inputs(function):
    losses = function()
    return lambda: losses


def adds_gradients_twice(function):
    return lambda: function() and function()


@pytest.mark.parametrize(
    "capture", [fail, runs_out_of_memory, freezes_its_inputs, adds_gradients_twice]
)
def test_a_capture(run_with, capture):
    assert "without CUDA graphs" in run_with(lambda _: Layers(capture=capture))


def test_a_gpu_that_torch_cannot_use_stops_the_run_unless_the_cpu_was_asked_for(monkeypatch):
    listing = subprocess.CompletedProcess([], 0, "GPU 0: Tesla T4 (UUID: GPU-0)\n")
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("subprocess.run", lambda *_, **__: listing)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    auto = tiny_config({"MODEL.DEVICE": "auto"})
    with pytest.raises(UserError, match=r"has an NVIDIA GPU.*MODEL.DEVICE cpu"):
        choose_device(auto)
    assert choose_device(tiny_config()).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(auto).type == "cpu"
