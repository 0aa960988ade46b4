"""Writes Forest R-CNN's trees for a trained model's classes, as a config to add to a recipe.

The visual tree clusters each class's mean box-head features, and the geometric tree its mean mask.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import yaml
from forest_rcnn import TREES
from torch import Tensor

from longtail import Detector, ops
from longtail.data.datasets import Dataset, load_dataset, object_labels
from longtail.data.images import fit
from longtail.data.mapper import SceneFile
from longtail.structures.batch import Batch, collate

MASK_SIDE = 28


def images_of_each_class(dataset: Dataset, labels: np.ndarray, count: int) -> np.ndarray:
    images = dataset.store.object_images
    return np.unique(
        np.concatenate([np.unique(images[labels == c])[:count] for c in set(labels) - {-1}])
    )


def batches(detector: Detector, dataset: Dataset, per_class: int) -> Iterator[Batch]:
    labels, settings = object_labels([dataset], detector.class_names), detector.cfg.INPUT
    for image in images_of_each_class(dataset, labels, per_class):
        height, width = fit(dataset.sizes[image], settings.MIN_SIZE_TEST, settings.MAX_SIZE_TEST)
        scene = SceneFile(dataset, labels, image, (height, width), settings.FORMAT == "RGB")
        sample = scene.sample(with_masks=True)
        if len(sample.boxes):
            yield collate([sample], detector.model.size_divisibility).to(detector.model.device)


@torch.no_grad()
def describe(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """The features and the mask of each ground-truth box of one image."""
    _, pyramid = model.features(batch.images, batch.sizes)
    regions = model.roi_heads.box_pooler.regions(batch.boxes, batch.classes >= 0)
    features = model.roi_heads.box_head(*ops.read_pyramid(pyramid, [regions]))
    masks = ops.rasterize(batch.outlines, batch.outlines.spans[0], batch.boxes[0], MASK_SIDE)
    return features.flatten(1), masks.flatten(1).float()


def cluster(values: Tensor, classes: Tensor, num_classes: int, parents: int) -> list[int]:
    """k-means of the classes' means."""
    sums = values.new_zeros(num_classes, values.shape[1]).index_add_(0, classes, values)
    means = sums / classes.bincount(minlength=num_classes).clamp(min=1)[:, None]
    cv2.setRNGSeed(0)
    stop = (cv2.TERM_CRITERIA_MAX_ITER, 100, 0.0)
    found: Any = None
    _, found, _ = cv2.kmeans(means.cpu().numpy(), parents, found, stop, 10, cv2.KMEANS_PP_CENTERS)
    return found.ravel().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkpoint", help="a model that was trained without the forest, or its run's folder")
    add("--output", type=Path, required=True, metavar="FILE.yaml")
    add("--parents", type=int, nargs=2, default=(25, 50), metavar=("VISUAL", "GEOMETRIC"))
    add("--lexical", type=Path, metavar="FILE.yaml", help="a third tree: each class's parent")
    add("--images-per-class", type=int, default=50)
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} exists.")

    detector = Detector.load(args.checkpoint)
    names, data = detector.class_names, detector.cfg.DATASETS
    trees = []
    if args.lexical:
        parent_of = yaml.safe_load(args.lexical.read_bytes())
        if missing := [name for name in names if name not in parent_of]:
            parser.error(f"{args.lexical} has no parent for {missing}.")
        trees.append(np.unique([parent_of[n] for n in names], return_inverse=True)[1].tolist())
    rows = [
        (batch.classes[0], *describe(detector.model, batch))
        for name in data.TRAIN
        for batch in batches(detector, load_dataset(name, data.IMAGE_ROOT), args.images_per_class)
    ]
    classes, *descriptions = map(torch.cat, zip(*rows, strict=True))
    for values, parents in zip(descriptions, args.parents, strict=True):
        trees.append(cluster(values, classes, len(names), parents))
    args.output.write_text(yaml.safe_dump({TREES: trees}, default_flow_style=None))


if __name__ == "__main__":
    main()
