"""Each Triton form against its plain form: under the interpreter, or on a GPU if there is one."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    enliven,
    random_boxes,
    random_polygon,
    random_pyramid,
    random_record,
    tiny_config,
)

from longtail import ops
from longtail.modeling import LongTailRCNN
from longtail.ops.outlines import NO_EDGES, bitmap_edges, polygon_edges

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def full_size(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def on_the_device():
    with torch.device(DEVICE):
        yield


def both_forms(op):
    results = []
    for use_kernels in (True, False):
        with ops.use_kernels(use_kernels):
            torch.manual_seed(1)
            results.append(op())
    return results


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("count", "counts", "own_boxes"),
    [
        (1500, [5, 0, 12], False),
        (70, [1, 12], True),
        (1, [0], False),
        full_size(240_000, [700, 0, 12, 40] * 4, False),
    ],
)
def test_match(count, counts, own_boxes, whole):
    boxes = random_boxes(len(counts) if own_boxes else 1, count, whole=whole)
    objects = random_boxes(len(counts), max(*counts, 1), whole=whole)
    ours, plain = both_forms(lambda: ops.match(boxes, objects, torch.tensor(counts)))
    torch.testing.assert_close(ours, plain, atol=0, rtol=0)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("shape", [(3, 90), (1, 1), (2, 0), full_size((80, 2000))])
def test_nms(shape, whole):
    boxes, labels = random_boxes(*shape, whole=whole), torch.randint(0, 2, shape)
    valid = torch.rand(shape) < torch.linspace(1, 0, shape[0])[:, None]
    ours, plain = both_forms(lambda: ops.nms(boxes, valid, labels, 0.25))
    assert ours.equal(plain)


@pytest.mark.parametrize(("count", "size"), [(12, 28), (4, 5), (0, 28), full_size(2048, 28)])
def test_rasterize(count, size):
    rng, boxes = np.random.default_rng(0), random_boxes(count)
    edges = [
        polygon_edges(
            [random_polygon(rng, np.add(box, (-9, -9, 9, 9))) for _ in range(rng.integers(1, 4))]
        )
        for box in boxes.cpu().numpy()
    ]
    if count:
        edges[:2] = NO_EDGES, bitmap_edges(rng.random((6, 6)) < 0.5) * [16, 16, 16, 16, 1]
        boxes[2, 2:] = boxes[2, :2]
    packed = ops.Outlines.pack([edges], max(count, 1))
    outlines = packed._replace(edges=packed.edges.float().to(DEVICE))
    spans = packed.spans[0, :count].to(DEVICE)
    ours, plain = both_forms(lambda: ops.rasterize(outlines, spans, boxes, size))
    assert ours.equal(plain) and (plain.any() or not count)


@pytest.mark.parametrize(
    ("count", "channels", "ratio", "dtype"),
    [
        (5, 20, 0, torch.float32),
        (4, 136, 2, torch.float32),
        (4, 16, 0, torch.float16),
        (0, 16, 0, torch.float32),
        full_size(512, 256, 0, torch.float32),
        full_size(512, 256, 0, torch.bfloat16),
    ],
)
def test_read_pyramid_and_its_gradient(count, channels, ratio, dtype):
    _, pyramid = random_pyramid(channels=channels, side=256)
    boxes = random_boxes(2, count, extent=1) * torch.logspace(1, 3, count)[:, None] - 6
    boxes[0, :1, 2:] = boxes[0, :1, :2]
    valid = torch.rand(2, count) < 0.9
    regions = [ops.Pooler(size, ratio, 2, 5).regions(boxes, valid) for size in (7, 14)]
    regions[0].valid[-1:] = False
    pixels = torch.randint(0, 2 * sum(pyramid.areas), (2, 4, 9))

    def read():
        features = pyramid.pixels.to(dtype).clone().requires_grad_()
        found = ops.read_pyramid(pyramid._replace(pixels=features), regions, pixels)
        sum((part * torch.randn(part.shape)).sum() for part in found).backward()
        return *found, features.grad

    tolerance = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 0.15}[dtype]
    torch.testing.assert_close(*both_forms(read), atol=tolerance, rtol=tolerance)


def test_the_whole_model():
    model = enliven(LongTailRCNN(tiny_config({"MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8})))
    with torch.device("cpu"):
        inputs = [random_record(64, 90, 3), random_record(50, 64, 0)]
    torch.testing.assert_close(*both_forms(lambda: model(inputs)), atol=1e-4, rtol=0)
    ours, plain = both_forms(lambda: model.eval()(inputs)[0]["instances"])
    torch.testing.assert_close(ours.pred_boxes.tensor, plain.pred_boxes.tensor, atol=0.01, rtol=0)


def test_every_launch_fits_the_shared_memory_of_turing_ampere_and_hopper():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    script = ROOT / "tests" / "ops" / "compile_kernels.py"
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    launches = [line.split() for line in done.stdout.splitlines()]
    limits = {"sm_75": 64 * 1024, "sm_80": 163 * 1024, "sm_86": 99 * 1024, "sm_90": 227 * 1024}
    names = ("_match", "_nms", "_rasterize", "_roi_align")
    assert {(name, sm) for name, sm, _ in launches} == set(itertools.product(names, limits))
    assert [launch for launch in launches if int(launch[2]) > limits[launch[1]]] == []
