"""Training and inference, in images a second: ours, and stock detectron2 at its best.

Both sides get the same weights, the same images at the same sizes, and the same batches, so the
peer also gains from our grouping by shape. It runs in mixed precision and channels-last.
"""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import loader
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper, build_detection_test_loader
from detectron2.data import transforms as T
from detectron2.data.datasets import load_lvis_json
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.modeling import GeneralizedRCNN
from detectron2.solver import build_optimizer
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from measure import Measurement, peak_gib, report, seconds, serve
from torch import Tensor

from longtail import ops
from longtail.acceleration.compiling import CompiledRegions
from longtail.acceleration.device import choose_device, choose_precision
from longtail.acceleration.layers import Layers
from longtail.checkpoint.models import load_model
from longtail.checkpoint.weight_files import read_weights
from longtail.config import load_config, stages_of
from longtail.data.datasets import ImageFiles
from longtail.data.loader import load_ahead
from longtail.engine.launch import Cluster, launch
from longtail.engine.run_data import RunData
from longtail.engine.step import training_step
from longtail.engine.testing import save_predictions
from longtail.inference.batched import checked_layers, detect_all
from longtail.outputs import Outputs

Counts = tuple[int, ...]
"""How many distinct batches there are, and how many steps warm up and are timed."""

_SMALL = {
    "INPUT": {"MIN_SIZE_TRAIN": 96, "MIN_SIZE_TEST": 96},
    "MODEL.RPN": dict.fromkeys(
        (f"{when}_NMS_TOPK_{mode}" for when in ("PRE", "POST") for mode in ("TRAIN", "TEST")), 24
    ),
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 4,
    "TEST.DETECTIONS_PER_IMAGE": 4,
}


class Setup(NamedTuple):
    annotations: str
    weights: str
    rehearses: bool
    batch: int = 2
    precision: str = ""
    compiles: bool = True
    processes: int = 1


def prepare(setup: Setup) -> tuple[CfgNode, RunData, torch.device]:
    workers = max((os.cpu_count() or 1) // setup.processes - 2, 1)
    settings = {
        "DATASETS.TRAIN": setup.annotations,
        "DATASETS.TEST": setup.annotations,
        "DATALOADER.NUM_WORKERS": workers if torch.cuda.is_available() else 0,
        "MODEL.PIXEL_STD": [57] * 3,
        "MODEL.ROI_HEADS.NUM_CLASSES": 1203,
        "SOLVER.BASE_LR": 1e-9,
        "SOLVER.IMS_PER_BATCH": setup.batch,
        "SEED": 0,
    } | (_SMALL if setup.rehearses else {})
    cfg = load_config("lvis_v1/r50_cab", [part for pair in settings.items() for part in pair])
    return cfg, RunData(stages_of(cfg)), choose_device(cfg)


def steer(boxes: Tensor, objects: Tensor, counts: Tensor) -> Tensor:
    """Puts 100 proposals on the objects, as a trained RPN does. An untrained one finds none."""
    count = min(100, boxes.shape[1])
    chosen = torch.rand(len(objects), count, device=boxes.device) * counts[:, None]
    near = ops.take(objects, chosen.long())
    sizes = (near[..., 2:] - near[..., :2]).repeat(1, 1, 2)
    return torch.cat([near + (torch.rand_like(near) - 0.5) * 0.45 * sizes, boxes[:, count:]], 1)


def forget_peak_memory() -> None:
    """Compiling, cuDNN's search the self-check and captures are reported with the warm-up."""
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def time_steps(
    cfg: CfgNode, load: Callable[[int], Any], step: Callable[[Any], object], counts: Counts
) -> Measurement:
    """The loader is kept busy to the end, as it is in a run."""
    (distinct, warm, timed), device = counts, choose_device(cfg)
    steps, workers = range(warm + timed + 128), cfg.DATALOADER.NUM_WORKERS

    def take(count: int) -> None:
        for item in islice(items, count):
            step(item)

    with closing(load_ahead(lambda n: load(n % distinct), steps, workers, device)) as items:
        warm_up = seconds(lambda: take(warm)), peak_gib()
        if device.type == "cuda":
            forget_peak_memory()
            take(distinct)
        rate = cfg.SOLVER.IMS_PER_BATCH * timed / seconds(lambda: take(timed))
    return Measurement(rate, peak_gib(), *warm_up)


def our_training(settings: dict[str, Any], *counts: int) -> None:
    setup = Setup(**settings)
    job = partial(_train_ours, setup, counts)
    launch(job, Cluster(setup.processes), torch.cuda.is_available())


def _train_ours(setup: Setup, counts: Counts) -> None:
    cfg, data, device = prepare(setup)
    model: Any = load_model(cfg, read_weights(setup.weights), data.classes, device)
    sample = model.roi_heads.sample
    model.roi_heads.sample = lambda found, batch: sample(
        found._replace(boxes=steer(found.boxes, batch.boxes, batch.counts)), batch
    )
    with ExitStack() as stack:
        if setup.precision:
            dtype = getattr(torch, setup.precision)
            stack.enter_context(patch("longtail.engine.step.choose_precision", lambda *_: dtype))
        if setup.rehearses:
            compiles = setup.compiles and setup.processes == 1
            compiled = CompiledRegions(model, "aot_eager") if compiles else None
            stand_ins = Layers(kernels=True, compiled=compiled, capture=lambda function: function)
            stack.enter_context(patch("longtail.engine.step.choose_layers", lambda *_: stand_ins))
        step = stack.enter_context(training_step(cfg, model, steps_left=10**9))
        batches = data.batches(cfg, 0, model.size_divisibility)
        measured = time_steps(cfg, batches, lambda item: step(item.parts, 0), counts)
        require_whole(step.fast_path.layers)
    if comm.is_main_process():
        report(measured)


def require_whole(layers: Layers) -> None:
    """A figure must not pass for the fast path's if it is a fallback's."""
    if layers.faults:
        raise SystemExit(f"The fast path fell back: {layers.faults}")


def stock_model(cfg: CfgNode, weights: str, device: torch.device) -> tuple[Any, torch.autocast]:
    model = GeneralizedRCNN(cfg)
    model.load_state_dict(torch.load(weights)["model"])
    dtype = torch.float16 if device.type == "cuda" else choose_precision(cfg, device)
    autocast = torch.autocast(device.type, dtype, dtype != torch.float32)
    return model.to(device, memory_format=torch.channels_last), autocast


def stock_training(settings: dict[str, Any], *counts: int) -> Measurement:
    setup = Setup(**settings)
    annotations, batch = setup.annotations, setup.batch
    cfg, data, device = prepare(setup)
    model, autocast = stock_model(cfg, setup.weights, device)
    records = load_lvis_json(annotations, f"{Path(annotations).parent}/")
    for annotation in (a for record in records for a in record["annotations"]):
        annotation["category_id"] %= 1203
    stream: Any = data.batches(cfg, 0, 32).streams[0]

    def load(step: int) -> list[Any]:
        inputs = []
        for plan, row in map(stream.locate, range(step * batch, (step + 1) * batch)):
            resize = T.ResizeShortestEdge(
                int(plan.draws[0][row]), cfg.INPUT.MAX_SIZE_TRAIN, "choice"
            )
            mapper = DatasetMapper(cfg, True, augmentations=[resize, T.RandomFlip()])
            inputs.append(mapper(records[stream.source.images[plan.entries[row]]]))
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

    with EventStorage():
        return time_steps(cfg, load, step, counts)


def time_inference(run: Callable[[int], None], warm: int, timed: int) -> Measurement:
    warm_up = seconds(lambda: run(warm)), peak_gib()
    forget_peak_memory()
    return Measurement(timed / seconds(lambda: run(timed)), peak_gib(), *warm_up)


def our_inference(settings: dict[str, Any], warm: int, timed: int) -> Measurement:
    setup = Setup(**settings)
    cfg, data, device = prepare(setup)
    model = load_model(cfg, read_weights(setup.weights), data.classes, device)
    (dataset,) = data.test(cfg)

    def run(count: int) -> None:
        first = ImageFiles("the images", dataset.paths[:count], dataset.sizes[:count])
        with tempfile.TemporaryDirectory() as folder:
            outputs, path = Outputs(Path(folder), "train"), Path(folder, "predictions.json")
            save_predictions(detect_all(model, cfg, first), dataset, data.classes, outputs, path)

    measured = time_inference(run, warm, timed)
    require_whole(checked_layers(model, cfg, data.batches(cfg, 0, 32)(0).parts[0]))
    return measured


@torch.no_grad()
def stock_inference(settings: dict[str, Any], warm: int, timed: int) -> Measurement:
    setup = Setup(**settings)
    cfg, _, device = prepare(setup)
    model, autocast = stock_model(cfg, setup.weights, device)
    records = load_lvis_json(setup.annotations, f"{Path(setup.annotations).parent}/")
    mapper, workers = DatasetMapper(cfg, False), cfg.DATALOADER.NUM_WORKERS

    def run(count: int) -> None:
        for inputs in build_detection_test_loader(
            records[:count], mapper=mapper, num_workers=workers
        ):
            with autocast:
                (found,) = model.eval()(inputs)
            instances_to_coco_json(found["instances"].to("cpu"), 0)

    return time_inference(run, warm, timed)


def our_loader(workers: int, steps: int) -> float:
    return loader.loader_speed(workers, steps, "cuda" if torch.cuda.is_available() else "cpu")


def stock_loader(workers: int, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return loader.stock(loader.write_data(Path(folder)), workers, steps).images_per_second


if __name__ == "__main__":
    serve(globals())
