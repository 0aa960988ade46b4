"""Small models, inputs and runs that many tests share."""

import json
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import yaml
from detectron2.structures import Boxes, Instances, PolygonMasks
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from longtail import ops
from longtail.acceleration.layers import Layers
from longtail.cli import main
from longtail.config import load_config
from longtail.engine.optimizer import Optimizer
from longtail.engine.step import TrainingStep
from longtail.modeling import build_model
from longtail.structures.batch import collate
from longtail.structures.classes import Category, Classes
from longtail.structures.nested import tensors_in
from longtail.structures.records import sample_from_record

ROOT = Path(__file__).parents[1]
CAB = {"MODEL.ROI_BOX_HEAD.SHARING.ALPHA": 0.5, "MODEL.ROI_MASK_HEAD.SHARING.ALPHA": 0.5}
STAGES = ("base", "mosaic", "scenes")

CLASSES = Classes(
    categories=[Category(number, name) for number, name in enumerate("abcdef", 1)],
    image_counts=[1900, 700, 90, 60, 8, 2],
    instance_counts=[50552, 1500, 420, 100, 10, 3],
    mean_scales=[30.0, 10.0, 60.0, 20.0, 50.0, 40.0],
    num_images=100170,
)


def overrides(settings):
    return [part for pair in settings.items() for part in pair]


def tiny_config(settings=None):
    """The smoke model, with the stock FPN's five levels and room for real sampling."""
    base = {
        "MODEL.DEVICE": "cpu",
        "MODEL.ROI_HEADS.NUM_CLASSES": len(CLASSES),
        "MODEL.ROI_BOX_HEAD.SHARING.ALPHA": 0,
        "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
        "MODEL.FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
        "MODEL.RPN.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"],
        "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3", "p4", "p5"],
        "MODEL.ANCHOR_GENERATOR.SIZES": [[16], [32], [64], [128], [256]],
        "STAGES": {},
    }
    return load_config("smoke", overrides(base | (settings or {})))


TINY_DECOUPLED = {
    "MODEL.DEVICE": "cpu",
    "MODEL.WEIGHTS": "",
    "MODEL.TIMM.NAME": "test_vit",
    "MODEL.PIXEL_STD": "(58, 58, 58)",
    "MODEL.REFINER": "{OBJECTS: 3, PROPOSALS: 3}",
    "MODEL.RPN.POST_NMS_TOPK_TEST": 16,
    "INPUT.MAX_SIZE_TRAIN": 128,
    "INPUT.MAX_SIZE_TEST": 128,
    "INPUT.OBJECT_CENTRIC_SIZE": 48,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.AMP.ENABLED": False,
}
"""own_data on a tiny backbone with random weights."""


def decoupled_config(settings=None):
    return load_config("own_data", overrides(TINY_DECOUPLED | (settings or {})))


def run_decoupled(data, output, settings=None, *flags):
    settings = TINY_DECOUPLED | (settings or {})
    return run_smoke(data, output, settings, "--config-file", "own_data", *flags)


def enliven(model):
    """Gives a fresh model outputs that vary, and norms that are not the identity."""
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if name.endswith(("norm.weight", "running_var")):
                value.uniform_(0.3, 0.5) if "conv3.norm.weight" in name else value.uniform_(
                    0.7, 1.3
                )
            elif name.endswith(("bias", "running_mean")):
                value.normal_(0, 0.1)
            elif name.endswith("weight") and ("predictor" in name or "rpn_head" in name):
                value.normal_(0, 0.03 if "bbox_pred" in name or "deltas" in name else 0.1)
    return model


def random_polygon(rng, box, points=7):
    return rng.uniform(box[:2], box[2:], (points, 2)).ravel()


def random_record(height, width, count, seed=0, classes=6):
    """An input in detectron2's format."""
    rng = np.random.default_rng(seed)
    size = np.exp(rng.uniform(np.log(6), np.log(0.9 * min(height, width)), (count, 1)))
    size = size * rng.uniform(0.7, 1, (count, 2))
    corner = rng.uniform(0, np.array([width, height]) - size)
    boxes = np.hstack([corner, corner + size]).astype(np.float32)
    polygons = [[random_polygon(rng, box) for _ in range(rng.integers(1, 3))] for box in boxes]
    instances = Instances(
        (height, width),
        gt_boxes=Boxes(torch.from_numpy(boxes)),
        gt_classes=torch.from_numpy(rng.integers(0, classes, count)),
        gt_masks=PolygonMasks(polygons),
    )
    image = torch.from_numpy(rng.integers(0, 256, (3, height, width), np.uint8))
    return {"image": image, "instances": instances, "height": height * 2 - 7, "width": width * 2}


def random_boxes(*shape, extent=100.0, whole=False):
    corner = torch.rand(*shape, 2) * extent * 0.6
    boxes = torch.cat([corner, corner + 1 + torch.rand(*shape, 2) * extent * 0.4], -1)
    return (boxes / 8).round() * 8 if whole else boxes  # whole numbers give ties and empty boxes


def random_pyramid(batch=2, channels=4, side=512):
    maps = [torch.randn(batch, channels, side // s, side // s + 1) for s in (4, 8, 16, 32)]
    grids = tuple(tuple(level.shape[2:]) for level in maps)
    return maps, ops.Pyramid(ops.Pyramid.flatten(maps), grids, 2)


def batch_of(*shapes, seed=0):
    """Of random images, each given as its height, width and number of objects."""
    records = [random_record(*shape, seed + number) for number, shape in enumerate(shapes)]
    return collate([sample_from_record(record) for record in records], 32)


def make_step(model, cfg, precision=torch.float32, **layers):
    optimizer = Optimizer(cfg.SOLVER, model, precision)
    return TrainingStep(model, optimizer, precision, Layers(**layers))


class NoHostOperands(TorchDispatchMode):
    """Refuses an operator that mixes host tensors with meta ones."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert all(x.is_meta or x.dim() == 0 for x in tensors_in((args, kwargs))), function
        return function(*args, **(kwargs or {}))


class NoHostValues(TorchFunctionMode):
    """Refuses the calls that copy Python's values to a device without going through an operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        assert name not in ("tensor", "as_tensor", "asarray", "new_tensor"), name
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            assert not any(isinstance(x, list | tuple | range | np.ndarray) for x in indices), name
        return function(*args, **(kwargs or {}))


def assert_reads_nothing_back(cfg):
    """A meta tensor has no values to read. The two modes also refuse values sent from the host."""
    model = build_model(cfg, CLASSES).to("meta")
    batch = batch_of((64, 90, 3), (50, 64, 0)).to("meta")
    model.losses(batch)  # the first step of a shape may prepare constants
    with NoHostOperands(), NoHostValues():
        sum(model.losses(batch).values()).backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def plain_kernels():
    """Stands in for the Triton kernels, which are slow under the interpreter."""
    names = ("match", "nms", "rasterize", "read_pyramid")
    return SimpleNamespace(**{name: ops.use_kernels(False)(getattr(ops, name)) for name in names})


def smoke_arguments(data, output, settings=None, *flags):
    """A command line that runs the smoke recipe on a generated dataset."""
    base = {
        "DATASETS.TRAIN": data / "train.json",
        "DATASETS.TEST": data / "val.json",
        "DATASETS.IMAGE_ROOT": data / "images",
        "DATASETS.OBJECT_CENTRIC": data / "object_centric",
        "MODEL.DEVICE": "cpu",
        "OUTPUT_DIR": output,
        "SEED": 1,
    }
    return ["--config-file", "smoke", *flags, *map(str, overrides(base | (settings or {})))]


def run_smoke(data, output, settings=None, *flags):
    main(["train", *smoke_arguments(data, output, settings, *flags)])
    return output


def weights_of(path):
    return torch.load(path / "model_final.pth" if path.is_dir() else path)["model"]


def assert_same_weights(first, second):
    first, second = weights_of(first), weights_of(second)
    assert first.keys() == second.keys()
    assert [key for key in first if not first[key].equal(second[key])] == []


def import_project(path):
    """Imports a file of projects/ under its own name, as running it beside its siblings would."""
    path = ROOT / "projects" / path
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    return import_module(path.stem)


def assert_same_detections(ours, theirs):
    assert len(ours) == len(theirs) > 0
    # Scores within rounding of each other may swap places, so pair each with its nearest.
    rows = [
        torch.cat([x.pred_boxes.tensor, x.pred_classes[:, None] * 10, x.scores[:, None] * 100], 1)
        for x in (ours, theirs)
    ]
    distance, nearest = torch.cdist(*rows, p=torch.inf).min(0)
    assert distance.max() < 0.01 and len(nearest.unique()) == len(theirs)
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-5, rtol=0)
    if theirs.has("pred_masks"):
        assert (
            ours.pred_masks[nearest] != theirs.pred_masks
        ).sum() < 1e-4 * theirs.pred_masks.sum()


def read_json(path):
    return json.loads(path.read_text())


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def records(folder):
    return [json.loads(line) for line in (folder / "metrics.json").read_text().splitlines()]


def changed_between(first, second):
    """The names of the weights that differ between two run folders or checkpoints."""
    first, second = weights_of(first), weights_of(second)
    return {key for key in first if not first[key].equal(second[key])}


def bases_of(recipe):
    """The names of the shipped configs in a shipped config's own `_BASE_`."""
    folder = (ROOT / "configs").resolve()
    path = folder / f"{recipe}.yaml"
    bases = yaml.safe_load(path.read_text()).get("_BASE_", [])
    paths = [
        (path.parent / base).resolve() for base in ([bases] if isinstance(bases, str) else bases)
    ]
    return [base.relative_to(folder).as_posix().removesuffix(".yaml") for base in paths]
