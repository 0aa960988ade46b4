"""Train a detector through all its stages, or evaluate one."""

import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import Any

from longtail.cli.reporting import reporting
from longtail.console import logger
from longtail.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--config-file", metavar="CFG", help="a yaml file, or a recipe such as lvis_v1/r50_cab")
    add("--resume", action="store_true", help="continue the run in OUTPUT_DIR, or start it")
    add("--eval-only", action="store_true", help="evaluate MODEL.WEIGHTS on DATASETS.TEST")
    add("--num-gpus", type=int, default=1, help="processes on each machine")
    add("--num-machines", type=int, default=1)
    add("--machine-rank", type=int, default=0, help="this machine's number, from 0")
    add("--dist-url", default="auto", help="tcp://HOST:PORT of machine 0, if there are several")
    add("opts", nargs="*", metavar="KEY VALUE", help="overrides of the config")


def run(args: Namespace) -> None:
    from longtail.acceleration.device import uses_gpus
    from longtail.checkpoint.moving import follow_run
    from longtail.config import apply_overrides, flatten, load_config, validate
    from longtail.engine.launch import Cluster, launch

    if not args.config_file and not len(args.opts) % 2:
        raise UserError("Give a config: --config-file FILE, or a recipe such as lvis_v1/r50_cab.")
    name, overrides = (
        (args.config_file, args.opts) if args.config_file else (args.opts[0], args.opts[1:])
    )
    cfg = load_config(name)
    if args.resume and Path(name).is_file():
        follow_run(cfg, Path(name).parent)
    apply_overrides(cfg, overrides)
    validate(cfg)
    for key in overrides[::2]:
        if stages := [stage for stage, own in cfg.STAGES.items() if key in flatten(own)]:
            logger.warning(
                f"{key} does not reach the stages that set their own: {', '.join(stages)}. "
                f"STAGES.{stages[0]}.{key} does."
            )
    cluster = Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    launch(partial(_job, cfg, args.eval_only, args.resume), cluster, uses_gpus(cfg))


def _job(cfg: Any, only_evaluates: bool, resume: bool) -> None:
    import torch
    from detectron2.utils import comm

    from longtail.checkpoint.run_folder import REPORT
    from longtail.engine.eval_only import eval_only, evaluation_folder
    from longtail.engine.interrupts import Interrupted
    from longtail.engine.run import train
    from longtail.report import check_report, write_report

    with reporting():
        folder = Path(cfg.OUTPUT_DIR).expanduser()
        folder = evaluation_folder(folder) if only_evaluates else folder
        check_report(folder / REPORT)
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
