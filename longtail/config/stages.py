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
        stages.append(Stage(name, own))
    return stages
