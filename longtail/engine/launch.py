"""Starting one process for each GPU, on one machine or several."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from longtail.errors import UserError

_PATIENCE = timedelta(hours=1)  # the others wait this long while the first process scores


@dataclass(frozen=True)
class Cluster:
    """detectron2's flags."""

    per_machine: int = 1
    machines: int = 1
    machine_rank: int = 0
    url: str = "auto"


def launch(job: Callable[[], object], cluster: Cluster, on_gpus: bool) -> None:
    """Runs `job` in every process. Under torchrun, this process is one of them already."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _join(job, "env://", on_gpus)
    if min(cluster.per_machine, cluster.machines) < 1 or cluster.machine_rank >= cluster.machines:
        raise UserError("--num-gpus and --num-machines must be 1 or more, and --machine-rank less.")
    if cluster.per_machine * cluster.machines == 1:
        job()
        return
    if on_gpus and cluster.per_machine > torch.cuda.device_count():
        raise UserError(f"--num-gpus is over this machine's {torch.cuda.device_count()} GPUs.")
    if cluster.url == "auto" and cluster.machines > 1:
        raise UserError("Several machines need --dist-url tcp://FIRST_MACHINE:PORT.")

    url = f"tcp://127.0.0.1:{_free_port()}" if cluster.url == "auto" else cluster.url
    group = mp.spawn(_child, (job, cluster, url, on_gpus), cluster.per_machine, join=False)

    def pass_on(number: int, _: object) -> None:
        for process in group.processes:
            if process.is_alive():
                os.kill(process.pid, number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    try:
        while not group.join(grace_period=5):
            pass
    except mp.ProcessExitedException as error:
        if error.exit_code > 0:  # it has said why
            sys.exit(error.exit_code)
        raise UserError(f"{error.msg.capitalize()}. --resume continues the run.") from error


def _child(
    index: int, job: Callable[[], object], cluster: Cluster, url: str, on_gpus: bool
) -> None:
    os.environ["LOCAL_RANK"] = str(index)
    os.environ["RANK"] = str(cluster.machine_rank * cluster.per_machine + index)
    os.environ["WORLD_SIZE"] = str(cluster.machines * cluster.per_machine)
    torch.set_num_threads(max(1, torch.get_num_threads() // cluster.per_machine))
    mp.set_start_method(mp.get_all_start_methods()[0], force=True)  # not "spawn", for loaders
    _join(job, url, on_gpus)


def _join(job: Callable[[], object], url: str, on_gpus: bool) -> None:
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("nccl" if on_gpus else "gloo", url, _PATIENCE, world, rank)
    if rank:
        logging.disable(logging.WARNING)
    job()
    dist.destroy_process_group()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
