"""Continuing a run from its own config, after its folder was moved or from another directory."""

import os
from pathlib import Path

from detectron2.config import CfgNode

from longtail.checkpoint.run_folder import Description
from longtail.config import flatten, set_key

_PATH_KEYS = (
    "DATASETS.IMAGE_ROOT",
    "DATASETS.OBJECT_CENTRIC",
    "DATASETS.TEST",
    "DATASETS.TRAIN",
    "INPUT.MOSAIC.BOXES",
)


def follow_run(cfg: CfgNode, folder: Path) -> None:
    """If `cfg`, read from a file in `folder`, is that of the run there, points it at that run."""
    description = Description.find(folder)
    if not description or description.config["OUTPUT_DIR"] != cfg.OUTPUT_DIR:
        return
    start = Path(description.working_directory)
    old_folder = os.path.abspath(start / Path(cfg.OUTPUT_DIR).expanduser())

    def relocated(name: str) -> str:
        old = Path(os.path.abspath(start / name))
        if old.is_relative_to(old_folder) and _exists(new := folder / old.relative_to(old_folder)):
            return str(new)
        return str(old) if _exists(old) and not _exists(Path(name)) else name

    for key, value in flatten(cfg).items():
        if key.endswith(_PATH_KEYS) and value:
            is_one = isinstance(value, str)
            set_key(cfg, key, relocated(value) if is_one else [relocated(name) for name in value])
    cfg.OUTPUT_DIR = str(folder)


def _exists(dataset: Path) -> bool:
    """A dataset's name can end in `:SPLIT`."""
    return dataset.exists() or Path(str(dataset).rsplit(":", 1)[0]).exists()
