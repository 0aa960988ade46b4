"""A run that is given a dataset and no yaml: its config, its checks and its validation split."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from longtail.check import check
from longtail.checkpoint import run_folder
from longtail.checkpoint.moving import follow_run
from longtail.config import apply_overrides, editable_copy, from_dict, load_config
from longtail.data.formats.discovery import parse_name
from longtail.data.splits import train_and_val
from longtail.errors import UserError, some

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OwnData:
    dataset: str
    cfg: CfgNode
    is_resumed: bool

    @staticmethod
    def configure(
        dataset: str, recipe: str | None, overrides: Sequence[Any], resume: bool
    ) -> "OwnData":
        """A resumed run keeps its own config, whatever the recipe or the machine is now."""
        defaults = ["OUTPUT_DIR", _default_folder(dataset), "DATASETS", {"TRAIN": (), "TEST": ()}]
        cfg = load_config(recipe or "own_data", [*defaults, *overrides])
        if cfg.DATASETS.TRAIN:
            raise UserError(f"Give either the dataset {dataset} or DATASETS.TRAIN, not both.")
        folder = Path(cfg.OUTPUT_DIR).expanduser()
        if resume and run_folder.any_checkpoint(folder):
            cfg = from_dict(run_folder.Description.read(folder).config)
            if _are_splits_of_one_dataset(cfg.DATASETS.TRAIN, cfg.DATASETS.TEST):
                cfg.DATASETS.TEST = ()  # to be found again, in case the dataset has moved
            follow_run(cfg, folder)
            return OwnData(dataset, apply_overrides(cfg, overrides), is_resumed=True)
        return OwnData(dataset, cfg, is_resumed=False)

    def prepare(self) -> CfgNode:
        """Checks the data, and returns the config with its splits. Every process calls it."""
        cfg = editable_copy(self.cfg)
        data, names = cfg.DATASETS, (self.dataset, *cfg.DATASETS.TEST)
        if comm.is_main_process():
            if not self.is_resumed:
                self._check()
            if not data.TEST:
                file = Path(cfg.OUTPUT_DIR).expanduser() / run_folder.SPLIT
                # Not by SEED, so that runs of different seeds have one test set.
                names = train_and_val(self.dataset, file, seed=0, image_root=data.IMAGE_ROOT)
        names = comm.all_gather(names)[0]
        data.TRAIN, data.TEST = names[:1], names[1:]
        return cfg

    def _check(self) -> None:
        """Training can skip a few broken images. It stops by itself at any other fault."""
        data = self.cfg.DATASETS
        findings = check(self.dataset, data.IMAGE_ROOT or None, data.OBJECT_CENTRIC)
        num_images = findings.images + sum(row.object_centric or 0 for row in findings.classes)
        if len(findings.faults) > math.ceil(self.cfg.DATALOADER.MAX_BROKEN_SHARE * num_images):
            raise UserError(f"{self.dataset} cannot be trained on: {some(findings.faults)}")
        logger.info(str(findings))


def _default_folder(dataset: str) -> str:
    """Named after the dataset's folder or zip. A file's name, such as data.yaml, says little."""
    path = parse_name(dataset)[0].resolve()
    if path.is_dir():
        return f"output/{path.name}"
    return f"output/{path.stem if path.suffix.lower() == '.zip' else path.parent.name}"


def _are_splits_of_one_dataset(train: Sequence[str], test: Sequence[str]) -> bool:
    datasets = {name.rpartition(":")[0] for name in (*train, *test)}
    return len(datasets) == 1 and "" not in datasets
