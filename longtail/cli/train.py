"""Train a detector on a dataset or by a config, or evaluate one."""

import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from longtail.cli.reporting import reporting
from longtail.errors import UserError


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
    from longtail.engine.launch import Cluster, launch
    from longtail.training import Job, is_dataset

    source, overrides = args.config_file, list[Any](args.opts)
    names_dataset = len(overrides) % 2 == 1 and is_dataset(overrides[0])
    if names_dataset or (len(overrides) % 2 and not source):
        source = overrides.pop(0)
    if not source:
        raise UserError(
            "Give a dataset, a yaml config or a recipe such as lvis_v1/r50_cab, and then any "
            "KEY VALUE pairs."
        )
    if args.object_centric:
        overrides = ["DATASETS.OBJECT_CENTRIC", args.object_centric, *overrides]
    if names_dataset:
        job = Job.for_dataset(source, args.config_file, overrides, args.resume)
    else:
        job = Job.for_config(source, overrides, args.resume)
    if args.eval_only and job.own_data and not job.own_data.is_resumed:
        raise UserError(
            "--eval-only needs a trained run. To evaluate one on this dataset: longtail train "
            f"RUN --resume --eval-only DATASETS.TEST {shlex.quote(source)}"
        )
    job.check(overrides)
    cluster = Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    work = job.evaluate if args.eval_only else job.train
    launch(partial(_in_each_process, work), cluster, uses_gpus(job.cfg))


def _in_each_process(work: Callable[[], object]) -> None:
    from longtail.engine.interrupts import Interrupted

    with reporting():
        try:
            work()
        except Interrupted as stop:
            sys.exit(stop.exit_code)
