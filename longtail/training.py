"""Training from Python. `longtail train` takes the same course."""

import logging
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventWriter

from longtail.checkpoint import run_folder
from longtail.checkpoint.moving import follow_run
from longtail.config import apply_overrides, editable_copy, flatten, load_config, validate
from longtail.config.loading import recipes
from longtail.console import logging_to_terminal
from longtail.data import formats
from longtail.engine.eval_only import eval_only, evaluation_folder
from longtail.engine.own_data import OwnData
from longtail.engine.run import refuse_used_folder, run_stages
from longtail.errors import UserError
from longtail.feature_cache import caching_features
from longtail.report import check_report, write_report

logger = logging.getLogger(__name__)

_DATASET_SUFFIXES = (".json", ".txt", ".xml", ".yaml", ".yml", ".zip")


@dataclass(frozen=True)
class Run:
    folder: Path
    results: dict[str, Any]
    """The content of results.json."""


def train(
    config: str | os.PathLike[str] | CfgNode,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    writers: Sequence[EventWriter] = (),
) -> Run:
    """Trains all stages in this process, evaluates them, and writes the report.

    Args:
        config: a recipe's name, a yaml file, a run's folder, a dataset, or a loaded config.
        overrides: values by dotted key.
        writers: are given every logged step and every evaluation, and are closed at the end.

    Raises:
        UserError: for a bad config or bad data.
        Interrupted: after saving, on Ctrl-C or SIGTERM.
    """
    pairs = [part for pair in (overrides or {}).items() for part in pair]
    with logging_to_terminal():
        if isinstance(config, CfgNode):
            job = Job(apply_overrides(editable_copy(config), pairs), resume)
        elif is_dataset(name := os.fspath(config)):
            job = Job.for_dataset(name, None, pairs, resume)
        else:
            job = Job.for_config(name, pairs, resume)
        job.check(pairs)
        folder = job.train(writers)
    comm.synchronize()
    return Run(folder, run_folder.read_results(folder) or {})


@dataclass(frozen=True)
class Job:
    cfg: CfgNode
    resume: bool
    own_data: OwnData | None = None

    @staticmethod
    def for_config(name: str, overrides: Sequence[Any], resume: bool) -> "Job":
        """`name` is a yaml file, a recipe, or a run's folder."""
        path = Path(name).expanduser()
        if name not in recipes() and _is_run(path):
            path /= run_folder.CONFIG
        cfg = load_config(str(path) if path.is_file() else name)
        if resume and path.is_file():
            follow_run(cfg, path.parent)
        return Job(apply_overrides(cfg, overrides), resume)

    @staticmethod
    def for_dataset(name: str, recipe: str | None, overrides: Sequence[Any], resume: bool) -> "Job":
        own_data = OwnData.configure(name, recipe, overrides, resume)
        return Job(own_data.cfg, resume, own_data)

    def check(self, overrides: Sequence[Any]) -> None:
        validate(self.cfg)
        for key in overrides[::2]:
            if stages := [stage for stage, own in self.cfg.STAGES.items() if key in flatten(own)]:
                logger.warning(
                    f"{key} does not reach the stages that set their own: {', '.join(stages)}. "
                    f"STAGES.{stages[0]}.{key} does."
                )

    def train(self, writers: Sequence[EventWriter] = ()) -> Path:
        """Returns the run's folder. Every process calls it."""
        folder = Path(self.cfg.OUTPUT_DIR).expanduser()
        if not self.resume:
            refuse_used_folder(folder)
        self._run(folder, lambda cfg: run_stages(cfg, self.resume, writers))
        command = ["predict", str(folder), "IMAGES", "--output", str(folder / "predictions")]
        logger.info(f"To use the model: longtail {shlex.join(command)}")
        return folder

    def evaluate(self) -> None:
        folder = evaluation_folder(Path(self.cfg.OUTPUT_DIR).expanduser())
        self._run(folder, lambda cfg: eval_only(cfg, self.resume))

    def _run(self, folder: Path, work: Callable[[CfgNode], object]) -> None:
        report = folder / run_folder.REPORT
        check_report(report)
        try:
            with caching_features():
                work(self.own_data.prepare() if self.own_data else self.cfg)
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The GPU ran out of memory. In training, double SOLVER.ACCUMULATE (now "
                f"{self.cfg.SOLVER.ACCUMULATE}), which keeps the batch; in evaluation, set "
                "TEST.IMS_PER_BATCH 1. --resume accepts both."
            ) from error
        if comm.is_main_process():
            write_report([folder], report)
            logger.info(f"The report is {report}.")


def is_dataset(name: str) -> bool:
    """A recipe or a run comes before a dataset of the same name."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() not in _DATASET_SUFFIXES:
        return False
    return name not in recipes() and not _is_run(path) and formats.is_dataset(name)


def _is_run(path: Path) -> bool:
    return (path / run_folder.CONFIG).is_file() and run_folder.Description.find(path) is not None
