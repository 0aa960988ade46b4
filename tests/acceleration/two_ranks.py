"""Two processes whose batches have different shapes, and so whose captures come at other steps."""

import copy

import torch
from detectron2.utils import comm
from helpers import batch_of, enliven, make_step, plain_kernels, tiny_config
from torch.utils._python_dispatch import TorchDispatchMode

from longtail import ops
from longtail.acceleration.layers import GRAPHS, KERNELS
from longtail.distributed import summed_over_processes
from longtail.engine.launch import Cluster, launch
from longtail.modeling import LongTailRCNN
from longtail.structures.nested import tensors_in


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            self.calls.append((function.name(), [x.shape for x in tensors_in(args)]))
        return function(*args, **(kwargs or {}))


def new_model(settings):
    torch.manual_seed(0)
    cfg = tiny_config({"MODEL.MASK_ON": False} | settings)
    return enliven(LongTailRCNN(cfg)), cfg


def assert_equal_on_both(value):
    torch.testing.assert_close(*comm.all_gather(value), atol=0, rtol=0)


def collectives_match(settings):
    model, cfg = new_model(settings)
    collectives, captured_at, number = Collectives(), [], -1

    def capture(function):
        def replay():
            before = len(collectives.calls)
            losses = function()
            assert len(collectives.calls) == before
            return losses

        captured_at.append(number)
        return replay

    step = make_step(model, cfg, capture=capture)
    sizes = [(64, 64)] * 4 if comm.get_rank() else [(64, 64), *[(64, 128)] * 3]
    with collectives:
        for number, size in enumerate(sizes):
            scenes = batch_of((*size, 2), seed=number + 9 * comm.get_rank())
            step([scenes, scenes._replace(is_pseudo=~scenes.is_pseudo)], number)
    assert step.fast_path.layers.names == [GRAPHS]
    assert comm.all_gather(captured_at) == [[0, 2], [0]]
    first, second = comm.all_gather(collectives.calls)
    assert first == second and len(first) >= 2 * len(sizes)
    assert_equal_on_both(model.state_dict())


def gradients_and_counts_are_those_of_all_images():
    settings = {"SOLVER.CLIP_GRADIENTS.ENABLED": False, "SOLVER.BASE_LR": 0}
    model, cfg = new_model(settings | {"MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME": "Seesaw"})
    alone, batch = copy.deepcopy(model), batch_of((64, 64, 3), seed=comm.get_rank())
    torch.manual_seed(1)
    make_step(model, cfg)([batch], 0)
    torch.manual_seed(1)
    sum(alone.losses(batch).values()).backward()
    for shared, own in zip(model.parameters(), alone.parameters(), strict=True):
        if own.requires_grad:
            torch.testing.assert_close(shared.grad, sum(comm.all_gather(own.grad)) / 2)
    seen, own = (m.roi_heads.box_predictor.classification.seen for m in (model, alone))
    assert seen.equal(sum(comm.all_gather(own)))


def one_ranks_fault_is_everyones():
    from longtail.ops import kernels

    vars(kernels).update(vars(plain_kernels()))
    if comm.get_rank():
        kernels.nms = lambda boxes, valid, *_: ~valid
    step = make_step(*new_model({}), kernels=True, capture=lambda function: function)
    step([batch_of((64, 64, 2))], 0)
    assert step.fast_path.layers.names == [] and "nms" in step.fast_path.layers.faults[KERNELS]
    assert not ops.chosen_kernels()


def a_model_that_communicates_is_never_captured():
    model, cfg = new_model({})
    model.backbone.register_forward_hook(lambda *_: summed_over_processes(torch.ones(1)) and None)
    step = make_step(model, cfg, capture=lambda function: 1 / 0)
    step([batch_of((64, 64, 2))], 0)
    assert "waits for the other processes" in step.fast_path.layers.faults[GRAPHS]


def job():
    collectives_match({"MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME": "Seesaw"})
    collectives_match(
        {"MODEL.ROI_BOX_HEAD.CLS_LOSS.NAME": "EQLv2", "MODEL.SELF_TRAINING.ENABLED": True}
    )
    gradients_and_counts_are_those_of_all_images()
    one_ranks_fault_is_everyones()
    a_model_that_communicates_is_never_captured()
    print("passed")


if __name__ == "__main__":
    launch(job, Cluster(per_machine=2), on_gpus=False)
