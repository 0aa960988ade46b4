"""SimCal (Wang et al., ECCV 2020): a second classification head, retrained for the tail.

Run it as `longtail` itself: python projects/simcal/simcal.py train --config-file ...
"""

from collections.abc import Iterator
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY
from torch import Tensor, nn

from longtail import ops
from longtail.cli import main
from longtail.config import add_check, add_keys
from longtail.modeling import BatchedROIHeads, BoxTargets, Losses, Proposals, Scored
from longtail.structures.batch import Batch
from longtail.structures.classes import Classes

add_keys({"MODEL.SIMCAL": {"CALIBRATE": False, "MAX_TAIL_INSTANCES": 300}})


@ROI_HEADS_REGISTRY.register()
class SimCalROIHeads(BatchedROIHeads):
    """The usual heads until a stage sets MODEL.SIMCAL.CALIBRATE."""

    image_counts: Tensor
    is_tail: Tensor

    @configurable
    def __init__(
        self,
        *,
        calibrated: nn.ModuleDict | None,
        classes: Classes,
        max_tail_instances: int,
        **arguments: Any,
    ) -> None:
        super().__init__(**arguments)
        self.calibrated = calibrated
        is_tail = torch.tensor(classes.instance_counts) <= max_tail_instances
        self.register_buffer("is_tail", is_tail, persistent=False)
        self.register_buffer("image_counts", torch.tensor(classes.image_counts), persistent=False)
        if calibrated:
            self.register_load_state_dict_pre_hook(_start_from_the_original_head)

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec], classes: Classes
    ) -> dict[str, Any]:
        arguments, simcal = super().from_config(cfg, input_shape, classes), cfg.MODEL.SIMCAL
        side = arguments["box_pooler"].size
        channels = input_shape[cfg.MODEL.ROI_HEADS.IN_FEATURES[0]].channels
        pooled = ShapeSpec(channels=channels, height=side, width=side)
        calibrated = (
            nn.ModuleDict(cls.box_layers(cfg, pooled, classes)) if simcal.CALIBRATE else None
        )
        return arguments | {
            "calibrated": calibrated,
            "classes": classes,
            "max_tail_instances": simcal.MAX_TAIL_INSTANCES,
        }

    def sample(self, proposals: Proposals, batch: Batch) -> tuple[BoxTargets, Tensor]:
        """Bi-level sampling: each image gives the RoIs of one class, and as many of background.

        The ClassFirst sampler drew a class and then an image of it. Given the image, each of its
        classes had a chance in inverse proportion to that class's number of images.
        """
        targets, matched = super().sample(proposals, batch)
        if not self.calibrated:
            return targets, matched
        slots = torch.arange(batch.classes.shape[1], device=matched.device)
        # The first of some exponential clocks, one for each class, is a weighted draw.
        clocks = -torch.rand(len(matched), self.num_classes, device=matched.device).log()
        waits = (clocks * self.image_counts).gather(1, batch.classes)
        drawn = waits.masked_fill(slots >= batch.counts[:, None], torch.inf).argmin(1, keepdim=True)
        foreground = targets.valid & (targets.labels == batch.classes.gather(1, drawn))
        background = targets.valid & (targets.labels == self.num_classes)  # in random order
        background &= background.cumsum(1) <= foreground.sum(1, keepdim=True)
        return targets._replace(valid=foreground | background), matched

    def box_losses(
        self,
        pooled: Tensor,
        regions: ops.Regions,
        targets: BoxTargets,
        pyramid: ops.Pyramid,
        batch: Batch,
    ) -> Losses:
        if not self.calibrated:
            return super().box_losses(pooled, regions, targets, pyramid, batch)
        head, predictor = self._calibrated_layers()
        return predictor.batch_losses(regions.spread(head(pooled).flatten(1)), targets)

    def score(self, pyramid: ops.Pyramid, proposals: Proposals, sizes: Tensor) -> Scored:
        """Dual-head inference: the calibrated head scores the tail, and the original the rest."""
        original = super().score(pyramid, proposals, sizes)
        if not self.calibrated:
            return original
        head, predictor = self._calibrated_layers()
        regions = self.box_pooler.regions(proposals.boxes, proposals.valid)
        (pooled,) = ops.read_pyramid(pyramid, [regions])
        calibrated = predictor.scores(regions.spread(head(pooled).flatten(1)))
        return original._replace(scores=torch.where(self.is_tail, calibrated, original.scores))

    def _calibrated_layers(self) -> tuple[Any, Any]:
        assert self.calibrated
        return self.calibrated["box_head"], self.calibrated["box_predictor"]


def _start_from_the_original_head(
    heads: Any, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    for name in heads.calibrated.state_dict():
        if prefix + name in state:
            state.setdefault(f"{prefix}calibrated.{name}", state[prefix + name])


@add_check
def _check(cfg: CfgNode) -> Iterator[str]:
    if cfg.MODEL.SIMCAL.CALIBRATE and cfg.MODEL.ROI_HEADS.NAME != "SimCalROIHeads":
        yield "MODEL.SIMCAL.CALIBRATE needs MODEL.ROI_HEADS.NAME SimCalROIHeads."


if __name__ == "__main__":
    main()
