"""Training and inference, in images a second: ours, and stock detectron2 at its best.

Both sides get the same weights, the same images at the same sizes, and the same batches, so the
peer also gains from our grouping by shape. It runs in mixed precision and channels-last.
"""

import os
import tempfile
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper, build_detection_test_loader
from detectron2.data import transforms as T
from detectron2.data.datasets import load_lvis_json
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.modeling import GeneralizedRCNN
from detectron2.solver import build_optimizer
from detectron2.utils.events import EventStorage
from measure import seconds, serve
from torch import Tensor

from longtail import ops
from longtail.acceleration.device import choose_device, choose_precision
from longtail.checkpoint.models import load_model
from longtail.checkpoint.weight_files import read_weights
from longtail.config import load_config, stages_of
from longtail.data.datasets import ImageFiles
from longtail.data.loader import load_ahead
from longtail.engine.run_data import RunData
from longtail.engine.step import training_step
from longtail.engine.testing import save_predictions
from longtail.inference.batched import detect_all


def prepare(annotations: str, batch: int = 2) -> tuple[CfgNode, RunData, torch.device]:
    on_gpu = torch.cuda.is_available()
    settings = {
        "DATASETS.TRAIN": annotations,
        "DATASETS.TEST": annotations,
        "DATALOADER.NUM_WORKERS": max((os.cpu_count() or 1) - 2, 1) if on_gpu else 0,
        "MODEL.PIXEL_STD": [57] * 3,
        "MODEL.ROI_HEADS.NUM_CLASSES": 1203,
        "SOLVER.BASE_LR": 1e-9,
        "SOLVER.IMS_PER_BATCH": batch,
        "SEED": 0,
    }
    cfg = load_config("lvis_v1/r50_cab", [part for pair in settings.items() for part in pair])
    return cfg, RunData(stages_of(cfg)), choose_device(cfg)


def steer(boxes: Tensor, objects: Tensor, counts: Tensor) -> Tensor:
    """Puts 100 proposals on the objects, as a trained RPN does. An untrained one finds none."""
    near = ops.take(
        objects, (torch.rand(len(objects), 100, device=boxes.device) * counts[:, None]).long()
    )
    near = near + (torch.rand_like(near) - 0.5) * 0.45 * (near[..., 2:] - near[..., :2]).repeat(
        1, 1, 2
    )
    return torch.cat([near, boxes[:, 100:]], 1)


def steps_a_second(
    step: Callable[[Any], object], data: Iterable[Any], warm: int, timed: int
) -> float:
    data = iter(data)
    for item in islice(data, warm):
        step(item)
    return timed / seconds(lambda: [step(item) and None for item in islice(data, timed)])


def our_training(annotations: str, weights: str, batch: int, warm: int, timed: int) -> float:
    cfg, data, device = prepare(annotations, batch)
    model = load_model(cfg, read_weights(weights), data.classes, device)
    sample = model.roi_heads.sample
    model.roi_heads.sample = lambda found, batch: sample(  # type: ignore[method-assign, assignment]
        found._replace(boxes=steer(found.boxes, batch.boxes, batch.counts)), batch
    )
    loader = load_ahead(
        data.batches(cfg, 0, 32), range(warm + timed + 64), cfg.DATALOADER.NUM_WORKERS, device
    )
    with training_step(cfg, model, cfg.SOLVER.MAX_ITER) as step:
        return batch * steps_a_second(lambda item: step(item.parts, 0), loader, warm, timed)


def stock_model(cfg: CfgNode, weights: str, device: torch.device) -> tuple[Any, torch.autocast]:
    model = GeneralizedRCNN(cfg)
    model.load_state_dict(torch.load(weights)["model"])
    dtype = torch.float16 if device.type == "cuda" else choose_precision(cfg, device)
    autocast = torch.autocast(device.type, dtype, dtype != torch.float32)
    return model.to(device, memory_format=torch.channels_last), autocast


def stock_training(annotations: str, weights: str, batch: int, warm: int, timed: int) -> float:
    cfg, data, device = prepare(annotations, batch)
    model, autocast = stock_model(cfg, weights, device)
    records = load_lvis_json(annotations, f"{Path(annotations).parent}/")
    for annotation in (a for record in records for a in record["annotations"]):
        annotation["category_id"] %= 1203
    stream: Any = data.batches(cfg, 0, 32).streams[0]

    def load(step: int) -> list[Any]:
        inputs = []
        for plan, row in map(stream.locate, range(step * batch, (step + 1) * batch)):
            resize = T.ResizeShortestEdge(int(plan.sides[row]), cfg.INPUT.MAX_SIZE_TRAIN, "choice")
            mapper = DatasetMapper(cfg, True, augmentations=[resize, T.RandomFlip()])
            inputs.append(mapper(records[stream.source.images[plan.entries[row, 0]]]))
        return inputs

    def steer_stock(_: Any, inputs: Any, outputs: Any) -> None:
        for found, truth in zip(outputs[0], inputs[2], strict=True):
            boxes, counts = found.proposal_boxes, torch.full((1,), len(truth), device=device)
            boxes.tensor = steer(boxes.tensor[None], truth.gt_boxes.tensor[None], counts)[0]

    model.proposal_generator.register_forward_hook(steer_stock)
    optimizer, scaler = (
        build_optimizer(cfg, model),
        torch.amp.GradScaler(init_scale=128, enabled=device.type == "cuda"),
    )

    def step(inputs: list[Any]) -> None:
        optimizer.zero_grad()
        with autocast:
            loss = torch.stack(list(model(inputs).values())).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    loader = load_ahead(load, range(warm + timed + 64), cfg.DATALOADER.NUM_WORKERS, device)
    with EventStorage():
        return batch * steps_a_second(step, loader, warm, timed)


def our_inference(annotations: str, weights: str, warm: int, timed: int) -> float:
    cfg, data, device = prepare(annotations)
    model, (dataset,) = load_model(cfg, read_weights(weights), data.classes, device), data.test(cfg)

    def run(count: int) -> None:
        first = ImageFiles("pictures", dataset.paths[:count], dataset.sizes[:count])
        with tempfile.TemporaryDirectory() as folder:
            save_predictions(
                detect_all(model, cfg, first), dataset, data.classes, Path(folder, "found.json")
            )

    run(warm)
    return timed / seconds(lambda: run(timed))


@torch.no_grad()
def stock_inference(annotations: str, weights: str, warm: int, timed: int) -> float:
    cfg, _, device = prepare(annotations)
    model, autocast = stock_model(cfg, weights, device)
    records, mapper = (
        load_lvis_json(annotations, f"{Path(annotations).parent}/"),
        DatasetMapper(cfg, False),
    )

    def run(count: int) -> None:
        workers = cfg.DATALOADER.NUM_WORKERS
        for inputs in build_detection_test_loader(
            records[:count], mapper=mapper, num_workers=workers
        ):
            with autocast:
                (found,) = model.eval()(inputs)
            instances_to_coco_json(found["instances"].to("cpu"), 0)

    run(warm)
    return timed / seconds(lambda: run(timed))


if __name__ == "__main__":
    serve(globals())
