"""How a run's stored score thresholds do on held-out images, beside the best single threshold.

    python benchmarks/thresholds.py RUN_DIR HELD_OUT [--images DIR] [--predictions FILE]

The best single threshold is found on the held-out images themselves, among all their scores, so no
single threshold chosen in advance can beat it. F1 is over all objects, by boxes at an IoU of 0.5.
The exit code is 1 if the stored thresholds reach less than 95% of its F1.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from longtail import Detector
from longtail.console import table
from longtail.data.datasets import Dataset, load_dataset
from longtail.evaluation.protocol import Protocol
from longtail.evaluation.results import read_results
from longtail.evaluation.thresholds import DEFAULT_THRESHOLD, Matches
from longtail.inference.batched import detect_all
from longtail.structures.predictions import Predictions

TARGET = 0.95


def detect(detector: Detector, dataset: Dataset) -> Predictions:
    """With the dataset's own categories. Classes that it lacks are left out."""
    place = {category.name: n for n, category in enumerate(dataset.store.categories)}
    categories = np.array([place.get(name, -1) for name in detector.class_names])
    batches = detect_all(detector.model, detector.cfg, dataset, masks=False)
    columns = ((one.image, categories[one.category], one.boxes, one.scores) for one in batches)
    image, category, boxes, scores = map(np.concatenate, zip(*columns, strict=True))
    return Predictions(image, category, boxes, scores)[category >= 0]


def best_single_threshold(matches: Matches) -> float:
    order = np.argsort(-matches.scores)
    scores, correct = matches.scores[order], matches.is_correct[order].cumsum()
    f1 = 2 * correct / (np.arange(1, len(order) + 1) + matches.num_objects.sum())
    is_last_of_its_score = np.diff(scores, append=-1) < 0
    return float(scores[(f1 * is_last_of_its_score).argmax()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="a run's folder, or a checkpoint")
    parser.add_argument("held_out", help="a dataset that the run neither trained nor validated on")
    parser.add_argument("--images", default="", help="where its images are")
    parser.add_argument("--predictions", type=Path, help="the run's results on it, if it has any")
    args = parser.parse_args()

    detector, dataset = Detector.load(args.run), load_dataset(args.held_out, args.images)
    if not detector.thresholds:
        sys.exit(f"{args.run} has no stored thresholds.")
    store = dataset.store
    found = read_results(args.predictions, store) if args.predictions else detect(detector, dataset)
    protocol = Protocol.allowing(store, detector.cfg.TEST.DETECTIONS_PER_IMAGE)
    matches, names = Matches.of(store, found, protocol), [c.name for c in store.categories]
    if not matches.is_correct.any():
        sys.exit(f"No detection in {args.held_out} is correct.")

    best = best_single_threshold(matches)
    candidates = {
        "stored": [detector.thresholds.get(name, DEFAULT_THRESHOLD) for name in names],
        f"best single, {best:.3f}": [best] * len(names),
        f"{DEFAULT_THRESHOLD}": [DEFAULT_THRESHOLD] * len(names),
    }
    rows, f1 = [], []
    for title, thresholds in candidates.items():
        by_class = matches.at(np.array(thresholds))
        total, class_mean = by_class.total(), by_class.f1[by_class.objects > 0].mean()
        figures = (total.precision, total.recall, total.f1, class_mean)
        rows.append([title, *(100 * float(figure) for figure in figures)])
        f1.append(float(total.f1))
    print(f"{len(store):,} images, {matches.num_objects.sum():,} objects")
    print(table(["thresholds", "precision", "recall", "F1", "mean F1 of classes"], rows))
    print(f"The stored thresholds reach {f1[0] / f1[1]:.1%} of the best single threshold's F1.")
    sys.exit(f1[0] < TARGET * f1[1])


if __name__ == "__main__":
    main()
