"""Teaching a trained model more classes from a few examples, with no gradient step."""

import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import torch
from detectron2.config import CfgNode
from msgspec.structs import replace

from longtail.checkpoint.class_rows import with_examples_matched
from longtail.checkpoint.run_folder import CONFIG
from longtail.checkpoint.weight_files import Weights
from longtail.data.datasets import (
    Dataset,
    ImageFiles,
    count_classes,
    load_dataset,
    object_labels,
    usable_images,
)
from longtail.data.formats import split_name
from longtail.data.object_centric import find_object_centric, new_categories
from longtail.data.sources import Scenes
from longtail.errors import UserError, some
from longtail.inference.examples import (
    NumberedBatches,
    object_centric_batches,
    scene_batches,
    studying,
)
from longtail.inference.look_alikes import look_alikes
from longtail.modeling import DecoupledDetector
from longtail.modeling.decoupled.examples import Examples
from longtail.structures.classes import Category, Classes, numbered_after

logger = logging.getLogger(__name__)

_THRESHOLD_FACTOR, _ENOUGH_EXAMPLES = 0.5, 5  # chosen on RealTail's val


@dataclass(frozen=True)
class Lesson:
    """Examples of new or known classes, as files."""

    classes: Classes
    """The known classes and then the new ones, with the annotations counted in."""
    annotated: Dataset | None
    photos: ImageFiles | None
    photo_labels: np.ndarray

    @staticmethod
    def find(known: Classes, roots: Sequence[str], annotations: str, image_root: str) -> "Lesson":
        """Raises a UserError for whatever is wrong with the files, before any long work."""
        if not (roots or annotations):
            raise UserError("Give object-centric images, annotations, or both.")
        categories, annotated = list(known.categories), None
        if annotations:
            annotated = load_dataset(split_name(annotations, "train", image_root), image_root)
            categories += _annotated_categories(annotated, categories)
            if unusable := len(annotated) - len(usable_images(annotations, annotated.paths)[0]):
                raise UserError(f"{unusable:,} of the images of {annotations} cannot be read.")
        categories += new_categories(roots, categories)
        classes = _counted(known, categories, annotated)
        if not roots:
            return Lesson(classes, annotated, None, np.zeros(0, int))
        found = find_object_centric(roots, categories)
        if found.unmatched:
            logger.warning(
                f"These folders are empty or name no one class: {some(found.unmatched)}."
            )
        photos, usable = usable_images("object-centric images", found.paths)
        labels = found.labels[usable]
        if lacking := [classes.names[n] for n in np.setdiff1d(found.labels, labels)]:
            raise UserError(f"No object-centric image of {some(lacking)} can be read.")
        return Lesson(classes, annotated, photos, labels)

    def teach(self, model: DecoupledDetector, cfg: CfgNode, known: Classes) -> DecoupledDetector:
        """A copy of `model`, whose classes are `known`, that has learned the examples."""
        taught = DecoupledDetector(cfg, self.classes)
        state = {key: value.cpu() for key, value in model.state_dict().items()}
        weights = Weights("the model", state, classes=known)
        taught.load_state_dict(with_examples_matched(weights, taught, self.classes))
        taught.place(model.device).eval()
        logger.info(f"New classes: {some(self.classes.names[len(known) :], 20) or 'none'}.")
        examples, files = self._examples(taught, cfg)
        for note in look_alikes(taught.classifier, examples, files, self.classes.names):
            logger.warning(note)
        taught.classifier.learn(examples)
        return taught

    def _examples(self, model: DecoupledDetector, cfg: CfgNode) -> tuple[Examples, list[str]]:
        """With the files that their `images` number."""
        parts: list[Examples] = []
        files: list[str] = []

        def study(batches: NumberedBatches, paths: np.ndarray) -> None:
            for numbers, batch in batches:
                own = model.examples(batch)
                parts.append(own._replace(images=torch.tensor(numbers)[own.images] + len(files)))
            files.extend(map(os.fsdecode, paths))

        with studying(model, cfg):
            if dataset := self.annotated:
                labels, rgb = (
                    object_labels([dataset], self.classes.names),
                    cfg.INPUT.FORMAT == "RGB",
                )
                scenes = Scenes([dataset], labels, skip_empty=True, rgb=rgb)
                batches = scene_batches(
                    model, cfg, scenes, np.arange(len(scenes)), exhaustive=False
                )
                study(batches, dataset.paths[scenes.images])
            if photos := self.photos:
                study(object_centric_batches(model, cfg, photos, self.photo_labels), photos.paths)
        return Examples.join(parts), files


def fine_tuning_advice(checkpoint: str) -> str:
    """For a model that must be trained to learn a class."""
    beside = (folder / CONFIG for folder in Path(checkpoint).absolute().parents[:2])
    config = next((str(path) for path in beside if path.is_file()), "ITS_CONFIG")
    command = ["longtail", "train", "DATASET", "--config-file", config, "MODEL.WEIGHTS", checkpoint]
    return (
        f"{checkpoint} cannot take classes without training: only a model of the own_data recipe "
        "can. Fine-tune it on a DATASET that has the old classes and the new. The old ones keep "
        f"their weights:\n  {shlex.join(command)}"
    )


def thresholds_for(
    classes: Classes, known: dict[str, float], before: Sequence[float], after: Sequence[float]
) -> dict[str, float]:
    """From the `known` ones, and the numbers of examples that the classes had and now have.

    An added class scores lower than one that training saw, and lower still with very few examples.
    """

    def share(examples: float) -> float:
        return min(examples / _ENOUGH_EXAMPLES, 1)

    boxed = zip(classes.instance_counts, classes.names, strict=True)
    by_count = [known[name] for count, name in sorted(boxed) if count and name in known]
    if not by_count:
        return {}
    fresh = _THRESHOLD_FACTOR * median(by_count[: (len(by_count) + 1) // 2])
    thresholds, had = dict(known), [*before, *[0] * (len(after) - len(before))]
    for name, old, new in zip(classes.names, had, after, strict=True):
        if new > old:
            thresholds[name] = round((known[name] / share(old) if old else fresh) * share(new), 4)
    return thresholds


def _annotated_categories(dataset: Dataset, known: Sequence[Category]) -> list[Category]:
    """The new ones that have objects. They keep their ids, unless a known class has one of them."""
    own, names = count_classes([dataset.store]), {category.name for category in known}
    if not any(own.instance_counts):
        raise UserError(f"{dataset.name} has no objects.")
    counted = zip(own.categories, own.instance_counts, strict=True)
    new = [category for category, count in counted if count and category.name not in names]
    if {category.id for category in new}.isdisjoint(category.id for category in known):
        return new
    fresh = numbered_after(known, [category.name for category in new])
    return [replace(category, id=own.id) for category, own in zip(new, fresh, strict=True)]


def _counted(known: Classes, categories: list[Category], annotated: Dataset | None) -> Classes:
    added = count_classes([annotated.store]) if annotated else Classes.uncounted([])
    place = {category.name: label for label, category in enumerate(categories)}
    images, instances, scales = (np.zeros(len(categories), kind) for kind in (int, int, float))
    for part in (known, added):
        for own, name in enumerate(part.names):
            if name in place:
                images[place[name]] += part.image_counts[own]
                instances[place[name]] += part.instance_counts[own]
                scales[place[name]] += part.instance_counts[own] * part.mean_scales[own]
    means, num_images = scales / instances.clip(1), known.num_images + added.num_images
    return Classes(categories, images.tolist(), instances.tolist(), means.tolist(), num_images)
