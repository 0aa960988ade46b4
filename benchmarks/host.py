"""Scoring, loading and stitching: ours and the peer's. Each imports only what it needs."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from measure import seconds, serve

SIDES = (640, 672, 704, 736, 768, 800)


def our_scoring(annotations: str, results: str) -> float:
    from longtail.cli import main

    return seconds(lambda: main(["score", annotations, results]))


def lvis_scoring(annotations: str, results: str) -> float:
    np.float = float  # type: ignore[attr-defined]  # the package has not been updated for NumPy
    from lvis import LVIS, LVISEval, LVISResults

    def work() -> None:
        truth, found = LVIS(annotations), json.loads(Path(results).read_bytes())
        for kind, unused in (("bbox", "segmentation"), ("segm", "bbox")):
            records = [{key: value for key, value in one.items() if key != unused} for one in found]
            LVISEval(truth, LVISResults(truth, records), kind).run()

    return seconds(work)


def our_loading(annotations: str) -> float:
    from longtail.config import load_config, stages_of
    from longtail.engine.run_data import RunData

    cfg = load_config("lvis_v1/r50_rfs", ["DATASETS.TRAIN", annotations, "SEED", 0])
    return seconds(lambda: RunData(stages_of(cfg)).batches(cfg, 0, 32).streams[0].locate(0))


def stock_loading(annotations: str) -> float:
    from detectron2.data import DatasetCatalog, build_detection_train_loader
    from detectron2.data.datasets import load_lvis_json

    from longtail.config import load_config

    DatasetCatalog.register(
        "tiled", lambda: load_lvis_json(annotations, f"{Path(annotations).parent}/")
    )
    cfg = load_config("lvis_v1/r50_rfs", ["DATASETS.TRAIN", "tiled"])
    return seconds(lambda: build_detection_train_loader(cfg))


def our_mosaics(folder: str, count: int) -> float:
    import cv2

    from longtail.data.object_centric import ObjectCentric
    from longtail.data.stream import Stream
    from longtail.data.transforms import Pipeline, RandomFlip, ResizeShortestEdge
    from longtail.mosaicos.mosaic import Mosaics
    from longtail.mosaicos.tiles import FixedTiles, fixed_boxes

    cv2.setNumThreads(0)
    paths = np.array([bytes(path) for path in sorted(Path(folder).iterdir())])
    tiles = FixedTiles(
        ObjectCentric(paths, np.zeros(len(paths), int), []), fixed_boxes("fixed", 0.8)
    )
    source = Mosaics(tiles, (2, 2), same_class=False, rgb=True)
    pipeline = Pipeline([ResizeShortestEdge(SIDES, 1333), RandomFlip("horizontal")])
    stream = Stream(source, source.epoch, pipeline, seed=[0])
    stream.sample(0, {})
    return count / seconds(lambda: [stream.sample(n, {}) and None for n in range(count)])


def stock_mosaics(folder: str, count: int) -> float:
    """Stitches as MosaicOS's script does, then maps as detectron2 does, with no file between."""
    from detectron2.data import detection_utils
    from detectron2.data import transforms as T
    from PIL import Image

    from longtail.mosaicos.tiles import fixed_boxes

    paths, rng = sorted(Path(folder).iterdir()), np.random.default_rng(0)
    augment = T.AugmentationList([T.ResizeShortestEdge(SIDES, 1333, "choice"), T.RandomFlip()])

    def join(parts: list[Any], axis: int) -> Any:
        least = min(part.size[axis] for part in parts)
        sizes = [[round(side * least / part.size[axis]) for side in part.size] for part in parts]
        resized = [
            part.resize(size, Image.Resampling.BICUBIC)
            for part, size in zip(parts, sizes, strict=True)
        ]
        return Image.fromarray(np.concatenate(resized, axis))

    def make() -> None:
        tiles = [Image.open(paths[n]).convert("RGB") for n in rng.integers(0, len(paths), 4)]
        mosaic = T.AugInput(np.asarray(join([join(tiles[:2], 1), join(tiles[2:], 1)], 0)))
        moves, size = augment(mosaic), mosaic.image.shape[:2]
        objects = [
            {"bbox": box * 100, "bbox_mode": 0, "category_id": 0}
            for _ in tiles
            for box in fixed_boxes("fixed", 0.8)
        ]
        objects = [
            detection_utils.transform_instance_annotations(one, moves, size) for one in objects
        ]
        detection_utils.annotations_to_instances(objects, size)
        np.ascontiguousarray(mosaic.image.transpose(2, 0, 1))

    make()
    return count / seconds(lambda: [make() for _ in range(count)])  # type: ignore[func-returns-value]


def command(*arguments: str) -> float:
    """A whole `longtail` command, imports included."""

    def work() -> None:
        from longtail.cli import main

        main(arguments)

    return seconds(work)


if __name__ == "__main__":
    serve(globals())
