"""The training step: fixed shapes, accumulation, replay and compilation."""

import copy
import shutil

import pytest
import torch
from helpers import CLASSES, enliven, random_record, tiny_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longtail import ops
from longtail.acceleration import graphs
from longtail.acceleration.compiling import Compiled
from longtail.engine.optimizer import Optimizer
from longtail.engine.step import TrainingStep, training_step
from longtail.modeling import LongTailRCNN
from longtail.modeling.rcnn.model import _as_sample
from longtail.structures.batch import collate

CAB = {"MODEL.ROI_BOX_HEAD.SHARING.ALPHA": 0.5, "MODEL.ROI_MASK_HEAD.SHARING.ALPHA": 0.5}


def batch_of(*shapes, seed=0):
    records = [random_record(*shape, seed + number) for number, shape in enumerate(shapes)]
    return collate([_as_sample(record) for record in records], 32)


def make_step(model, cfg, **extras):
    return TrainingStep(model, Optimizer(cfg.SOLVER, model, torch.float32), torch.float32, **extras)


class NoHostTensors(TorchDispatchMode):
    """A meta tensor has no values to read. This also refuses values sent from the host."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta or x.dim() == 0 for x in tensors), function
        return function(*args, **(kwargs or {}))


def assert_reads_nothing_back(cfg):
    model = LongTailRCNN(cfg, CLASSES).to("meta")
    batch = batch_of((64, 90, 3), (50, 64, 0)).to("meta")
    model(batch)  # the first step of a shape may prepare constants
    with NoHostTensors():
        sum(model(batch).values()).backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_a_step_reads_nothing_back_and_has_fixed_shapes():
    assert_reads_nothing_back(tiny_config(CAB))


def test_meta_tensors_would_expose_a_read_back(monkeypatch):
    monkeypatch.setattr(ops.pyramid, "in_use", lambda mask: mask.flatten().nonzero()[:, 0])
    with pytest.raises(NotImplementedError):
        assert_reads_nothing_back(tiny_config())


def test_the_fixed_shapes_of_a_gpu_give_the_losses_of_the_cpus_tight_ones(monkeypatch):
    model, batch = enliven(LongTailRCNN(tiny_config(CAB))), batch_of((64, 90, 2), (50, 64, 0))
    torch.manual_seed(1)
    tight = model(batch)
    for module in (ops.pyramid, ops.mask_targets):
        monkeypatch.setattr(module, "in_use", lambda mask: torch.arange(mask.numel()))
    monkeypatch.setattr(ops.pyramid, "_as_sparse_product", ops.pyramid._with_torchvision)
    torch.manual_seed(1)
    torch.testing.assert_close(model(batch), tight)


def test_accumulation_takes_the_mean_gradient_of_its_parts():
    cfg = tiny_config({"SOLVER.CLIP_GRADIENTS.ENABLED": False, "SOLVER.BASE_LR": 0})
    model, parts = enliven(LongTailRCNN(cfg)), [batch_of((64, 64, 3), seed=s) for s in (0, 1)]
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    losses = make_step(model, cfg)(parts, 0)
    torch.manual_seed(1)
    total = sum(sum(twin(part).values()) for part in parts) / 2
    total.backward()
    torch.testing.assert_close(sum(losses.values()), total.detach())
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


@pytest.mark.parametrize(("kind", "norm"), [("global_norm", 1), ("norm", 2**0.5)])
def test_clipping_is_over_all_tensors_or_each(kind, norm):
    cfg = tiny_config({"SOLVER.CLIP_GRADIENTS": {"CLIP_TYPE": kind, "CLIP_VALUE": 1}})
    layer = torch.nn.Linear(3, 3)
    (100 * layer(torch.ones(3)).sum()).backward()
    Optimizer(cfg.SOLVER, layer, torch.float32).step(0)
    assert torch.cat([p.grad.flatten() for p in layer.parameters()]).norm() == pytest.approx(norm)


def test_replay_sees_each_new_batch_through_the_buffers_it_recorded(monkeypatch):
    """The stand-in for a graph is the recorded closure, which holds its first batch's tensors."""
    monkeypatch.setattr(graphs, "WARM_UP_STEPS", 2)
    monkeypatch.setattr(graphs, "SIGHTINGS_BEFORE_RECORDING", 1)
    monkeypatch.setattr(graphs, "CANVAS_MULTIPLE", 32)
    monkeypatch.setattr(graphs, "MIN_OBJECTS", 16)
    monkeypatch.setattr(
        torch, "rand", lambda shape, device: torch.arange(shape[1]).expand(shape) * 0.618 % 1
    )
    cfg = tiny_config(CAB)
    model = enliven(LongTailRCNN(cfg))
    plain, replayed = (
        make_step(copy.deepcopy(model), cfg),
        make_step(model, cfg, recorder=lambda f: f),
    )
    shapes = [(64, 90, 9), (90, 64, 2), (60, 96, 1), (64, 90, 0), (96, 50, 40), (90, 64, 5)]
    for number, shape in enumerate(shapes * 2):
        batch = batch_of(shape, (40, 40, 3), seed=number)
        # Only the Triton form can do without these two, which a graph would freeze.
        batch = batch._replace(outlines=batch.outlines._replace(most_edges=14, most_polygons=2))
        torch.testing.assert_close(replayed([batch], number), plain([batch], number))
    assert len(replayed.replayer.replays) == 3  # landscape, portrait, and portrait with 40 objects


def test_compiled_regions_are_whole_and_serve_every_shape(monkeypatch):
    for module in (ops.pyramid, ops.mask_targets):
        monkeypatch.setattr(module, "in_use", lambda mask: torch.arange(mask.numel()))
    cfg = tiny_config(CAB)
    model = enliven(LongTailRCNN(cfg)).to(memory_format=torch.channels_last)
    plain = make_step(copy.deepcopy(model), cfg)
    compiled = make_step(
        model, cfg, compiled=Compiled(model, "inductor" if shutil.which("g++") else "aot_eager")
    )
    torch._dynamo.utils.counters.clear()
    for number, size in enumerate([(128, 192), (256, 128), (192, 192)]):
        batch, losses = batch_of((*size, 3 + number), (90, 70, 1)), []
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            for step in (compiled, plain):
                torch.manual_seed(number)
                losses.append(step([batch], number))
        torch.testing.assert_close(*losses)
    counters = torch._dynamo.utils.counters
    assert (
        counters["frames"]["ok"] == counters["frames"]["total"] > 7 and not counters["graph_break"]
    )
    assert "normalize" not in vars(model)


@pytest.mark.gpu
@pytest.mark.parametrize("steps_left", [1, 10**9], ids=["graphs", "compiled graphs"])
def test_the_fast_path_follows_the_plain_one(steps_left):
    settings = CAB | {"MODEL.DEVICE": "cuda", "SOLVER.AMP.ENABLED": False, "SOLVER.MAX_ITER": 40}
    first, curves = enliven(LongTailRCNN(tiny_config(settings))).cuda(), []
    for fast in (True, False):
        cfg, curve = tiny_config(settings | {"FAST_PATH": fast}), []
        with training_step(cfg, copy.deepcopy(first), steps_left) as step, ops.use_kernels(fast):
            for number in range(40):
                size = (128, 192) if number % 2 else (192, 128)
                parts = [batch_of((*size, 4), (90, 70, 2), seed=number + part) for part in (0, 99)]
                curve.append(sum(step(parts, number).values()).item())
            assert not fast or step.replayer.replays
        curves.append(sum(curve[20:]) / 20)
    assert curves[0] == pytest.approx(curves[1], rel=0.1)  # they draw different samples
