"""The passes over the training images that a model may ask for, besides its gradient steps."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from detectron2.config import CfgNode

from longtail.data.build import build_scenes
from longtail.data.datasets import usable_images
from longtail.data.selection import few_shot
from longtail.engine.run_data import RunData, shows_object_centric
from longtail.inference.examples import object_centric_batches, scene_batches, studying
from longtail.modeling import DetectionModel
from longtail.structures.batch import Batch

# The objects, and the object-centric images, that are sought out for a class and for all of them.
_OF_A_CLASS, _OF_ALL_CLASSES = 150, 20_000


@dataclass(frozen=True)
class Fitting:
    """Every process must make the same calls. A model that reads no batch costs nothing."""

    cfg: CfgNode
    data: RunData
    model: DetectionModel

    def calibrate(self) -> None:
        with (
            studying(self.model, self.cfg),
            closing(self._batches(object_centric=False)) as batches,
        ):
            self.model.calibrate(batches)

    def fit(self) -> None:
        object_centric = shows_object_centric(self.cfg)
        with studying(self.model, self.cfg), closing(self._batches(object_centric)) as batches:
            self.model.fit(batches)

    def _batches(self, object_centric: bool) -> Generator[Batch, None, None]:
        cfg, classes, rng = self.cfg, self.data.classes, np.random.default_rng(self.cfg.SEED)
        shots = min(_OF_A_CLASS, -(-_OF_ALL_CLASSES // len(classes)))
        scenes = build_scenes(cfg, self.data.train(cfg), classes)
        images, labels = scenes.objects()
        chosen = np.unique(images[few_shot(labels, shots, rng)])
        yield from (batch for _, batch in scene_batches(self.model, cfg, scenes, chosen, True))
        if object_centric:
            found = self.data.object_centric(cfg)
            keep = few_shot(found.labels, shots, rng)
            files, usable = usable_images("object-centric images", found.paths[keep])
            numbered = object_centric_batches(self.model, cfg, files, found.labels[keep][usable])
            yield from (batch for _, batch in numbered)
