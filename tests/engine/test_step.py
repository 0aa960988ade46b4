"""The training step: fixed shapes, accumulation and clipping."""

import copy

import pytest
import torch
from helpers import (
    CAB,
    CLASSES,
    NoHostOperands,
    NoHostValues,
    assert_reads_nothing_back,
    batch_of,
    enliven,
    make_step,
    plain_kernels,
    tiny_config,
)

from longtail import ops
from longtail.engine.optimizer import Optimizer
from longtail.modeling import LongTailRCNN


def test_a_step_reads_nothing_back_and_has_fixed_shapes():
    assert_reads_nothing_back(tiny_config(CAB))


def test_meta_tensors_would_expose_a_read_back(monkeypatch):
    monkeypatch.setattr(ops.pyramid, "in_use", lambda mask: mask.flatten().nonzero()[:, 0])
    with pytest.raises(NotImplementedError):
        assert_reads_nothing_back(tiny_config())


@pytest.mark.parametrize(
    "send",
    [
        lambda x: torch.tensor([1, 2], device=x.device),
        lambda x: x.new_tensor([1, 2]),
        lambda x: x[[0, 1]],
        lambda x: x[:, [0, 1]],
        lambda x: torch.ones(2).to(x.device),
    ],
)
def test_the_guards_would_expose_values_sent_from_the_host(send):
    x = torch.zeros(2, 2, device="meta")
    with pytest.raises(AssertionError), NoHostOperands(), NoHostValues():
        send(x)


def test_inference_with_the_kernels_reads_nothing_back():
    model = LongTailRCNN(tiny_config(CAB), CLASSES).to("meta").eval()
    batch = batch_of((64, 90, 3), (50, 64, 0)).to("meta")
    with ops.use_kernels(plain_kernels()):
        model.detect(batch)
        with NoHostOperands(), NoHostValues():
            assert model.detect(batch).masks.shape[:2] == (2, 10)


@pytest.mark.parametrize("threshold", [0, 0.15, 1])
def test_inference_that_never_waits_gives_the_same_detections(threshold):
    cfg = tiny_config(CAB | {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": threshold})
    model, batch = enliven(LongTailRCNN(cfg)).eval(), batch_of((64, 90, 3), (50, 64, 0))
    waiting = model.detect(batch)
    with ops.use_kernels(plain_kernels()):
        fixed = model.detect(batch)
    assert fixed.valid.equal(waiting.valid) and fixed.valid.any() == (threshold < 1)
    torch.testing.assert_close(*([x[one.valid] for x in one] for one in (fixed, waiting)))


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
