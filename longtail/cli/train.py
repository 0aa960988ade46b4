"""Train a detector on a dataset or by a config, or evaluate one."""

import shlex
import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longtail.cli.reporting import reporting
from longtail.console import logger
from longtail.errors import UserError

if TYPE_CHECKING:
    from detectron2.config import CfgNode

    from longtail.engine.own_data import OwnData

_DATASET_SUFFIXES = (".json", ".txt", ".xml", ".yaml", ".yml", ".zip")


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s DATASET|CFG|RUN [options] [KEY VALUE ...]"
    add = parser.add_argument
    add("--config-file", metavar="CFG", help="a yaml file, or a recipe such as lvis_v1/r50_cab")
    add(
        "--object-centric",
        action="append",
        metavar="DIR",
        help="images with no boxes, in one folder a class",
    )
    add("--resume", action="store_true", help="continue the run in OUTPUT_DIR, or start it")
    add("--eval-only", action="store_true", help="evaluate MODEL.WEIGHTS on DATASETS.TEST")
    add("--num-gpus", type=int, default=1, help="processes on each machine")
    add("--num-machines", type=int, default=1)
    add("--machine-rank", type=int, default=0, help="this machine's number, from 0")
    add("--dist-url", default="auto", help="tcp://HOST:PORT of machine 0, if there are several")
    add("opts", nargs="*", metavar="KEY VALUE", help="overrides of the config")


def run(args: Namespace) -> None:
    from longtail.acceleration.device import uses_gpus
    from longtail.config import flatten, validate
    from longtail.engine.launch import Cluster, launch
    from longtail.engine.own_data import OwnData

    source, overrides = args.config_file, list[Any](args.opts)
    names_dataset = len(overrides) % 2 == 1 and _is_dataset(overrides[0])
    if names_dataset or (len(overrides) % 2 and not source):
        source = overrides.pop(0)
    if not source:
        raise UserError(
            "Give a dataset, a yaml config or a recipe such as lvis_v1/r50_cab, and then any "
            "KEY VALUE pairs."
        )
    if args.object_centric:
        overrides = ["DATASETS.OBJECT_CENTRIC", args.object_centric, *overrides]
    own_data = None
    if names_dataset:
        own_data = OwnData.configure(source, args.config_file, overrides, args.resume)
        if args.eval_only and not own_data.is_resumed:
            raise UserError(
                "--eval-only needs a trained run. To evaluate one on this dataset: longtail train "
                f"RUN --resume --eval-only DATASETS.TEST {shlex.quote(source)}"
            )
    cfg = own_data.cfg if own_data else _load(source, overrides, args.resume)
    validate(cfg)
    for key in overrides[::2]:
        if stages := [stage for stage, own in cfg.STAGES.items() if key in flatten(own)]:
            logger.warning(
                f"{key} does not reach the stages that set their own: {', '.join(stages)}. "
                f"STAGES.{stages[0]}.{key} does."
            )
    cluster = Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    launch(partial(_job, cfg, own_data, args.eval_only, args.resume), cluster, uses_gpus(cfg))


def _is_dataset(name: str) -> bool:
    """A recipe or a run comes before a dataset of the same name."""
    from longtail.config.loading import recipes
    from longtail.data.formats import is_dataset

    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() not in _DATASET_SUFFIXES:
        return False
    return name not in recipes() and not _is_run(path) and is_dataset(name)


def _is_run(path: Path) -> bool:
    from longtail.checkpoint.run_folder import CONFIG, Description

    return (path / CONFIG).is_file() and Description.find(path) is not None


def _load(name: str, overrides: list[Any], resume: bool) -> "CfgNode":
    """`name` is a yaml file, a recipe, or a run's folder."""
    from longtail.checkpoint.moving import follow_run
    from longtail.checkpoint.run_folder import CONFIG
    from longtail.config import apply_overrides, load_config
    from longtail.config.loading import recipes

    path = Path(name).expanduser()
    if name not in recipes() and _is_run(path):
        path /= CONFIG
    cfg = load_config(str(path) if path.is_file() else name)
    if resume and path.is_file():
        follow_run(cfg, path.parent)
    return apply_overrides(cfg, overrides)


def _job(cfg: "CfgNode", own_data: "OwnData | None", only_evaluates: bool, resume: bool) -> None:
    import torch
    from detectron2.utils import comm

    from longtail.checkpoint.run_folder import REPORT
    from longtail.engine.eval_only import eval_only, evaluation_folder
    from longtail.engine.interrupts import Interrupted
    from longtail.engine.run import refuse_used_folder, train
    from longtail.report import check_report, write_report

    with reporting():
        folder = Path(cfg.OUTPUT_DIR).expanduser()
        if only_evaluates:
            folder = evaluation_folder(folder)
        elif not resume:
            refuse_used_folder(folder)
        check_report(folder / REPORT)
        if own_data:
            cfg = own_data.prepare()
        try:
            (eval_only if only_evaluates else train)(cfg, resume)
        except Interrupted as stop:
            sys.exit(stop.exit_code)
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The GPU ran out of memory. In training, double SOLVER.ACCUMULATE (now "
                f"{cfg.SOLVER.ACCUMULATE}), which keeps the batch; in evaluation, set "
                "TEST.IMS_PER_BATCH 1. --resume accepts both."
            ) from error
        if comm.is_main_process():
            write_report([folder], folder / REPORT)
            logger.info(f"The report is {folder / REPORT}.")
            if not only_evaluates:
                command = [
                    "predict",
                    str(folder),
                    "IMAGES",
                    "--output",
                    str(folder / "predictions"),
                ]
                logger.info(f"To use the model: longtail {shlex.join(command)}")
