"""Trains own_data without a dataset's rare classes, adds them afterwards, and scores both kinds.

Their objects stay in the training images, unlabelled. The scores go to add_classes.csv.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from runs import ROOT, Results, circumstances, steps_of, timed

from longtail import Detector
from longtail.data.datasets import Dataset, count_classes, load_dataset
from longtail.data.mapper import Mapper
from longtail.data.object_centric import find_object_centric
from longtail.evaluation.protocol import Protocol
from longtail.evaluation.scoring import Scorer
from longtail.evaluation.thresholds import Matches
from longtail.feature_cache import caching_features
from longtail.inference.postprocess import to_original
from longtail.modeling import DecoupledDetector
from longtail.structures.batch import collate
from longtail.structures.classes import Category
from longtail.structures.predictions import Predictions

EXCLUDE = "cococrop_*"
SCORES = ("new_AP", "old_AP", "new_F1", "best_new_F1")


def without(file: dict[str, Any], rare: list[Category]) -> dict[str, Any]:
    ids = {category.id for category in rare}
    return file | {
        "categories": [own for own in file["categories"] if own["id"] not in ids],
        "annotations": [own for own in file["annotations"] if own["category_id"] not in ids],
        "images": [
            image | {key: sorted(set(image[key]) - ids) for key in image if key.endswith("_ids")}
            for image in file["images"]
        ],
    }


def few_annotated(file: dict[str, Any], rare: list[Category], count: int) -> dict[str, Any]:
    """Each class in its first `count` images. Nothing else is labelled there."""
    annotations = []
    for category in rare:
        own = [each for each in file["annotations"] if each["category_id"] == category.id]
        images = sorted({each["image_id"] for each in own})[:count]
        annotations += [each for each in own if each["image_id"] in images]
    used = {each["image_id"] for each in annotations}
    return file | {
        "annotations": annotations,
        "images": [i for i in file["images"] if i["id"] in used],
    }


def photo_folders(root: Path, rare: list[Category], count: int | None, folder: Path) -> list[Path]:
    """For each class that has photos, a folder to add it from, with `count` random ones."""
    found, rng = find_object_centric([str(root)], rare, [EXCLUDE]), np.random.default_rng(0)
    shutil.rmtree(folder, ignore_errors=True)
    for label in np.unique(found.labels):
        (own := folder / str(label) / rare[label].name).mkdir(parents=True)
        for path in rng.permutation(found.paths[found.labels == label])[:count]:
            shutil.copy(path.decode(), own)
    return sorted(folder.iterdir())


def lessons(
    base: Detector, file: dict[str, Any], rare: list[Category], args: argparse.Namespace
) -> Iterator[tuple[str, Detector]]:
    yield "none", base
    for count in (1, 5, None):
        folders = photo_folders(args.object_centric, rare, count, args.output / "photos")
        yield f"photos: {count or 'all'}", base.add_classes(folders)
    detector = base
    for folder in folders:
        detector = detector.add_classes(folder)
    yield "photos: all; one class at a time", detector
    (few := args.output / "few.json").write_text(json.dumps(few_annotated(file, rare, 5)))
    yield "annotated images: 5", base.add_classes((), few, args.images)


@torch.no_grad()
def predict(detectors: dict[str, Detector], dataset: Dataset) -> dict[str, Predictions]:
    """The detectors differ in their classifiers alone, so the boxes are found once for them all."""
    models = {
        name: own.model
        for name, own in detectors.items()
        if isinstance(own.model, DecoupledDetector)
    }
    base, size = models["none"], detectors["none"].cfg.INPUT
    mapper, parts = (
        Mapper(size.MAX_SIZE_TEST, rgb=True),
        {name: list[Predictions]() for name in models},
    )
    for image in range(len(dataset)):
        batch = collate([mapper.plain(dataset, size.MIN_SIZE_TEST, image)], base.size_divisibility)
        batch = batch.to(base.device)
        located = base.locate(base.pixels(batch), batch.sizes)._replace(masks=None)
        for name, model in models.items():
            parts[name].append(to_original(model.classify(located), batch, [image], dataset.sizes))
    names, joined = [category.name for category in dataset.store.categories], {}
    for name, own in parts.items():
        fields = ("image", "category", "boxes", "scores")
        images, labels, *rest = (
            np.concatenate([getattr(p, field) for p in own]) for field in fields
        )
        places = np.array([names.index(each) for each in detectors[name].class_names])
        joined[name] = Predictions(images, places[labels], *rest)
    return joined


def score(
    detector: Detector, found: Predictions, dataset: Dataset, rare: list[Category]
) -> dict[str, float]:
    """F1 is the new classes', at their stored threshold and at the best one for these images."""
    store, protocol = dataset.store, Protocol.of(dataset.store)
    names = [category.name for category in store.categories]
    is_new = np.isin(names, [category.name for category in rare])
    scores = Scorer(store, protocol, None)(found)["bbox"]
    by_class = np.array([scores[f"AP-{name}"] for name in names], float)
    matches = Matches.of(store, found, protocol)
    stored = np.array([detector.thresholds.get(name, 1) for name in names])
    tried = [stored, *(np.full(len(names), value) for value in np.geomspace(0.003, 0.9, 60))]
    own, *others = (float(100 * matches.at(each).total(is_new).f1) for each in tried)
    means = (float(np.nanmean(by_class[kind])) for kind in (is_new, ~is_new))
    return dict(zip(SCORES, (*means, own, max(others)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the dataset's, in the table")
    for option in ("train", "val", "images", "object-centric", "output"):
        parser.add_argument(f"--{option}", type=Path, required=True)
    parser.add_argument(
        "--test", nargs=2, metavar=("FILE", "IMAGES"), help="to score; default: val"
    )
    parser.add_argument("--set", nargs=2, action="extend", default=[], metavar=("KEY", "VALUE"))
    parser.add_argument("--csv", type=Path, default=ROOT / "benchmarks/add_classes.csv")
    args = parser.parse_args()
    file, run = json.loads(args.train.read_text()), args.output / "base"
    classes = count_classes([load_dataset(str(args.train), str(args.images)).store])
    rare = [
        own
        for own, group in zip(classes.categories, classes.frequencies, strict=True)
        if group == "r"
    ]

    if not (run / "results.json").exists():
        run.mkdir(parents=True, exist_ok=True)
        own = ["SEED", 1, "OUTPUT_DIR", run, "DATASETS.IMAGE_ROOT", args.images, *args.set]
        own += [
            "DATASETS.OBJECT_CENTRIC",
            args.object_centric,
            "DATASETS.OBJECT_CENTRIC_EXCLUDE",
            EXCLUDE,
        ]
        for key, path in (("TRAIN", args.train), ("TEST", args.val)):
            reduced = args.output / f"{key.lower()}.json"
            reduced.write_text(json.dumps(without(json.loads(path.read_text()), rare)))
            own += [f"DATASETS.{key}", reduced]
        timed(run, "train_net.py", "--config-file", "own_data", "--resume", *own)

    dataset = load_dataset(*map(str, args.test or (args.val, args.images)))
    results = Results(args.csv, ("dataset", "split", "examples"))
    with caching_features():
        detectors = dict(lessons(Detector.load(run), file, rare, args))
        for name, found in predict(detectors, dataset).items():
            row = {"dataset": args.name, "split": "test" if args.test else "val", "examples": name}
            scores = score(detectors[name], found, dataset, rare)
            results.write({**row, "steps": steps_of(run), **scores, **circumstances(run)})
    print(results.summary(results.key, SCORES))


if __name__ == "__main__":
    main()
