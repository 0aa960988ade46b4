"""A run as a list of stages, each with a whole config of its own."""

import logging
from typing import NamedTuple

from detectron2.config import CfgNode

from longtail.config.loading import editable_copy, flatten, set_key

logger = logging.getLogger(__name__)


class Stage(NamedTuple):
    name: str
    cfg: CfgNode


def stages_of(cfg: CfgNode) -> list[Stage]:
    """Each stage overrides the run's config, not the stage before it."""
    stages = []
    for name, overrides in (cfg.STAGES or {"train": {}}).items():
        own = editable_copy(cfg)
        own.STAGES.clear()
        for key, value in flatten(overrides).items():
            set_key(own, key, value)
        if own.INPUT.MOSAIC.SHARE == "auto":
            own.INPUT.MOSAIC.SHARE = _auto_mosaic_share(own)
        stages.append(Stage(name, own))
    return stages


def drop_optional_mosaics(cfg: CfgNode) -> None:
    """A stage with INPUT.MOSAIC.OPTIONAL trains on scenes if there are no images for mosaics."""
    for name, own in stages_of(cfg):
        if own.INPUT.MOSAIC.OPTIONAL and own.INPUT.MOSAIC.SHARE and not _has_mosaic_images(own):
            logger.warning(f"DATASETS.OBJECT_CENTRIC is empty, so stage {name} has no mosaics.")
            set_key(cfg, f"STAGES.{name}.INPUT.MOSAIC.SHARE", 0)


def _auto_mosaic_share(cfg: CfgNode) -> float:
    """One image in eight and at least one a batch, if there are images to make mosaics of."""
    return 1 / min(max(cfg.SOLVER.IMS_PER_BATCH, 2), 8) if _has_mosaic_images(cfg) else 0.0


def _has_mosaic_images(cfg: CfgNode) -> bool:
    return bool(cfg.DATASETS.OBJECT_CENTRIC) or cfg.INPUT.MOSAIC.BOXES.endswith(".json")
