"""A run as a list of stages, each with a whole config of its own."""

from typing import NamedTuple

from detectron2.config import CfgNode

from longtail.config.loading import flatten, set_key


class Stage(NamedTuple):
    name: str
    cfg: CfgNode


def stages_of(cfg: CfgNode) -> list[Stage]:
    """Each stage overrides the run's config, not the stage before it."""
    stages = []
    for name, overrides in (cfg.STAGES or {"train": {}}).items():
        own = cfg.clone()
        own.STAGES.clear()
        for key, value in flatten(overrides).items():
            set_key(own, key, value)
        if own.INPUT.MOSAIC.SHARE == "auto":
            own.INPUT.MOSAIC.SHARE = _auto_mosaic_share(own)
        stages.append(Stage(name, own))
    return stages


def _auto_mosaic_share(cfg: CfgNode) -> float:
    """One image in eight and at least one a batch, if there are pictures to make mosaics of."""
    has_images = cfg.DATASETS.OBJECT_CENTRIC or cfg.INPUT.MOSAIC.BOXES.endswith(".json")
    return 1 / min(max(cfg.SOLVER.IMS_PER_BATCH, 2), 8) if has_images else 0.0
