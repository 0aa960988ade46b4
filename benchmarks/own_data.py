"""Trains on Aquarium and Signs, adds the scores to own_data.csv, and prints the summary.

The methods are own_data, the R-CNN for a CPU, and DETR, which trains for own_data's whole time.
A finished run is not repeated.
"""

import argparse
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from runs import ROOT, Results, circumstances, minutes_of, python, steps_of, timed

from longtail.data.cache import load_store
from longtail.data.datasets import count_classes
from longtail.evaluation.protocol import Protocol
from longtail.evaluation.results import read_results
from longtail.evaluation.scoring import Scorer

METHODS = ("own_data", "own_data_rcnn_cpu", "detr")
SCORES = ("AP", "AP50", "APr")


class Data(NamedTuple):
    train: str
    tests: dict[str, str]
    """By split. A run's time includes evaluating the first."""
    images: str = ""
    object_centric: str = ""


def aquarium(folder: Path) -> Data:
    return Data(f"{folder}:train", {"val": f"{folder}:val", "test": f"{folder}:test"})


def signs(folder: Path) -> Data:
    images, object_centric = str(folder / "images"), str(folder / "object_centric")
    return Data(f"{folder}/train.json", {"val": f"{folder}/val.json"}, images, object_centric)


def run_recipe(
    recipe: str, data: Data, seed: int, folder: Path, overrides: list[str]
) -> list[Path]:
    """Returns each test set's predictions."""
    first, *others = data.tests.items()
    if not (folder / "results.json").exists():
        own = ["SEED", seed, "DATASETS.TRAIN", data.train, "DATASETS.TEST", first[1], *overrides]
        own += ["DATASETS.IMAGE_ROOT", data.images, "DATASETS.OBJECT_CENTRIC", data.object_centric]
        timed(
            folder, "train_net.py", "--config-file", recipe, "--resume", "OUTPUT_DIR", folder, *own
        )
    for split, name in others:
        if not (folder / split / "results.json").exists():
            own = ["MODEL.WEIGHTS", folder, "DATASETS.TEST", name, "OUTPUT_DIR", folder / split]
            python("train_net.py", "--config-file", folder / "config.yaml", "--eval-only", *own)
    return [next((folder / part).glob("predictions_*.json")) for part in ("train", *dict(others))]


def run_detr(data: Data, seed: int, folder: Path, minutes: float) -> list[Path]:
    if not (folder / "steps.txt").exists():
        own = ["--images", data.images, "--minutes", minutes, "--seed", seed, "--output", folder]
        timed(folder, "benchmarks/detr.py", data.train, *data.tests.values(), *own)
    return [folder / f"predictions_{number}.json" for number in range(len(data.tests))]


def box_scores(data: Data, test: str, predictions: Path) -> dict[str, Any]:
    """By COCO's protocol, the same for every method."""
    store, classes = (
        load_store(test, data.images),
        count_classes([load_store(data.train, data.images)]),
    )
    scores = Scorer(store, Protocol.of(store), classes)(read_results(predictions, store))["bbox"]
    return {name: scores[name] for name in SCORES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aquarium", type=Path, help="its folder")
    parser.add_argument("--signs", type=Path, help="its folder")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--set", nargs=2, action="extend", default=[], metavar=("KEY", "VALUE"))
    parser.add_argument("--output", type=Path, default=Path("output/own_data"))
    parser.add_argument("--csv", type=Path, default=ROOT / "benchmarks/own_data.csv")
    args = parser.parse_args()
    results = Results(args.csv, ("dataset", "method", "seed", "split"))
    datasets = {"aquarium": args.aquarium and aquarium(args.aquarium)}
    datasets["signs"] = args.signs and signs(args.signs)
    for (name, data), seed, method in product(datasets.items(), args.seeds, args.methods):
        if not data:
            continue
        folder = args.output / name / f"{method}_{seed}"
        if method == "detr":
            files = run_detr(data, seed, folder, minutes_of(args.output / name / "own_data_1"))
            steps = int((folder / "steps.txt").read_text())
        else:
            files, steps = run_recipe(method, data, seed, folder, args.set), steps_of(folder)
        for (split, test), file in zip(data.tests.items(), files, strict=True):
            row = {"dataset": name, "method": method, "seed": seed, "split": split, "steps": steps}
            results.write(row | box_scores(data, test, file) | circumstances(folder))
    print(results.summary(("dataset", "split", "method"), (*SCORES, "minutes")))


if __name__ == "__main__":
    main()
