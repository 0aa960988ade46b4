"""The speed of lvis_v1/r50_best's loader, beside detectron2's, on generated data like LVIS."""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, build_detection_train_loader
from detectron2.data.datasets import load_coco_json

from longtail.config import load_config, stages_of
from longtail.console import table
from longtail.data.loader import load_ahead
from longtail.engine.run_data import RunData

NUM_IMAGES, NUM_CLASSES, OBJECTS_PER_IMAGE = 2000, 100, 12
SCENE_SIZES = [(480, 640)] * 3 + [(427, 640)] * 3 + [(640, 480), (640, 427)]  # COCO's commonest
OBJECT_CENTRIC_SIZES = [(375, 500)] * 2 + [(333, 500), (500, 375)]  # ImageNet's


class Speed(NamedTuple):
    images_per_second: float
    worker_ms: float  # CPU time per image, in all workers together
    main_ms: float  # CPU time per image in the process that trains


def loader_speed(workers: int, steps: int, device: str = "cpu") -> float:
    """Images a second in steady state. On a GPU, this includes the copy to it."""
    with tempfile.TemporaryDirectory() as folder:
        cfg = write_data(Path(folder))
        return ours(cfg, workers, steps, torch.device(device)).images_per_second


def ours(cfg: CfgNode, workers: int, steps: int, device: torch.device) -> Speed:
    stages = stages_of(cfg)
    batches = RunData(stages).batches(stages[0].cfg, 0, 32)

    def batch_sizes() -> Iterator[int]:
        with closing(load_ahead(batches, range(10**9), workers, device)) as loader:
            for data in loader:
                yield sum(len(part.to(device).images) for part in data.parts)

    return _measure(batch_sizes(), workers, steps)


def stock(cfg: CfgNode, workers: int, steps: int) -> Speed:
    """It has no copy-paste or mosaics, and leaves the padding of a batch to the model."""
    cfg, (path,) = cfg.clone(), cfg.DATASETS.TRAIN
    DatasetCatalog.register(path, lambda: _stock_records(Path(path)))
    cfg.DATALOADER.NUM_WORKERS = workers
    return _measure((len(batch) for batch in build_detection_train_loader(cfg)), workers, steps)


def _stock_records(path: Path) -> list[dict[str, Any]]:
    records = load_coco_json(path, path.parent)
    for record in records:
        for annotation in record["annotations"]:
            annotation["category_id"] -= 1
    return records


def _measure(batch_sizes: Any, workers: int, steps: int) -> Speed:
    """The warm-up takes more batches than the workers can have made in advance."""

    def clocks() -> np.ndarray:
        in_workers = sum(_cpu_seconds(child.pid) for child in multiprocessing.active_children())
        return np.array([time.perf_counter(), in_workers, time.process_time()])

    with closing(batch_sizes):
        sum(islice(batch_sizes, 3 * workers + 1))
        start = clocks()
        images = sum(islice(batch_sizes, steps))
        wall, in_workers, in_main = (clocks() - start) / images
    return Speed(1 / wall, 1000 * in_workers, 1000 * in_main)


def _cpu_seconds(pid: int | None) -> float:
    """A running process's user and system time, or NaN on a system other than Linux."""
    path = Path(f"/proc/{pid}/stat")
    if not path.exists():
        return np.nan
    return sum(map(int, path.read_text().rpartition(")")[2].split()[11:13])) / os.sysconf(
        "SC_CLK_TCK"
    )


def write_data(folder: Path) -> CfgNode:
    """Writes scenes and object-centric images, and returns the recipe's config for them."""
    rng = np.random.default_rng(0)
    names = [f"class_{number}" for number in range(NUM_CLASSES)]
    scenes = [folder / "images" / f"{number}.jpg" for number in range(NUM_IMAGES)]
    sizes = _write_images(scenes, SCENE_SIZES, rng)
    tiles = [folder / "object_centric" / name / f"{n}.jpg" for name in names for n in range(9)]
    _write_images(tiles, OBJECT_CENTRIC_SIZES, rng)

    images = [
        {"id": number, "file_name": f"images/{number}.jpg", "height": height, "width": width}
        for number, (height, width) in enumerate(sizes)
    ]
    owners = rng.integers(NUM_IMAGES, size=NUM_IMAGES * OBJECTS_PER_IMAGE).tolist()
    shares = 1 / np.arange(1, NUM_CLASSES + 1) ** 1.5
    classes = rng.choice(NUM_CLASSES, len(owners), p=shares / shares.sum()).tolist()
    annotations = [
        {"id": number, "image_id": image, "category_id": label + 1} | _object(sizes[image], rng)
        for number, (image, label) in enumerate(zip(owners, classes, strict=True))
    ]
    categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    path = folder / "train.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    data = ["DATASETS.TRAIN", path, "DATASETS.OBJECT_CENTRIC", folder / "object_centric"]
    threshold = ["DATALOADER.REPEAT_THRESHOLD", 0.01]
    return load_config("lvis_v1/r50_best", [*data, *threshold, "SEED", 0])


def _write_images(
    paths: list[Path], sizes: list[tuple[int, int]], rng: np.random.Generator, distinct: int = 32
) -> list[tuple[int, int]]:
    """Decoding time follows file size, and these have COCO's four bits a pixel."""
    chosen = [sizes[number % len(sizes)] for number in range(len(paths))]
    for number, (path, (height, width)) in enumerate(zip(paths, chosen, strict=True)):
        path.parent.mkdir(parents=True, exist_ok=True)
        if number >= distinct:
            os.link(paths[number % distinct], path)
            continue
        smooth = cv2.resize(rng.uniform(30, 225, (30, 40, 3)), (width, height))
        image = (smooth + rng.normal(0, 5, (height, width, 1))).clip(0, 255).astype(np.uint8)
        full_colour = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
        cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 95, *full_colour])
    return chosen


def _object(size: tuple[int, int], rng: np.random.Generator) -> dict[str, Any]:
    """A polygon of 10 to 80 points, and from 8 to 300 pixels across."""
    radius = np.exp(rng.uniform(np.log(4), np.log(150)))
    angles = np.linspace(0, 2 * np.pi, rng.integers(10, 81), endpoint=False)
    offsets = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(0.8, 1, (len(angles), 1))
    points = (rng.uniform(radius, np.array(size[::-1]) - radius) + radius * offsets).round(2)
    box = [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]
    return {"bbox": box, "area": 2.5 * radius**2, "segmentation": [points.ravel().tolist()]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        best = write_data(Path(folder))
        plain = best.clone()
        plain.INPUT.PASTE, plain.INPUT.MOSAIC.SHARE = 0, 0
        speeds = {
            "copy-paste and mosaics": ours(best, args.workers, args.steps, args.device),
            "neither": ours(plain, args.workers, args.steps, args.device),
            "detectron2, with neither": stock(plain, args.workers, args.steps),
        }
    header = ["loader", "images/s", "workers' CPU ms/image", "main process's CPU ms/image"]
    print(table(header, [[name, *speed] for name, speed in speeds.items()]))


if __name__ == "__main__":
    main()
