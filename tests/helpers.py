"""Small models, inputs and runs that many tests share."""

import json
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, PolygonMasks

from longtail.cli import main
from longtail.config import load_config
from longtail.structures.classes import Category, Classes

ROOT = Path(__file__).parents[1]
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


def read_json(path):
    return json.loads(path.read_text())


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def records(folder):
    return [json.loads(line) for line in (folder / "metrics.json").read_text().splitlines()]
