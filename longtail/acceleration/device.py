"""Which device to compute on, and in what precision."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from detectron2.config import CfgNode

from longtail import torch_private
from longtail.errors import UserError

T = TypeVar("T")


def uses_gpus(cfg: CfgNode) -> bool:
    """Refuses to fall back to the CPU on a machine whose GPU torch cannot use."""
    if cfg.MODEL.DEVICE == "cpu":
        return False
    if problem := unusable_gpu():
        raise UserError(f"{problem} To use the CPU, set MODEL.DEVICE cpu.")
    return torch.cuda.is_available()


def unusable_gpu() -> str | None:
    """The cause and the remedy, if there is an NVIDIA GPU that torch cannot use."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or is_hidden or not shutil.which("nvidia-smi"):
        return None
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    if not listing.startswith("GPU"):
        return None
    problem = f"This machine has an NVIDIA GPU, and torch {torch.__version__}"
    if torch.version.cuda:
        return (
            f"{problem} cannot use it. Update the driver to one for CUDA {torch.version.cuda}, "
            "and check CUDA_VISIBLE_DEVICES."
        )
    return (
        f"{problem} is a build for CPUs. Install CUDA builds of torch and detectron2: remove "
        ".conda and run `make env GPU=1`."
    )


def choose_device(cfg: CfgNode) -> torch.device:
    name = cfg.MODEL.DEVICE
    if not uses_gpus(cfg) and name in ("auto", "cpu"):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0) + int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        present = f"this machine has {torch.cuda.device_count()} GPUs"
        raise UserError(f"MODEL.DEVICE {name} and --num-gpus ask for GPU {index}, and {present}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_precision(cfg: CfgNode, device: torch.device) -> torch.dtype:
    """The fastest type that the device has instructions for."""
    if not (cfg.SOLVER.AMP.ENABLED and cfg.FAST_PATH):
        return torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if torch_private.has_bf16_instructions() else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    mixed = dtype != torch.float32
    # A CUDA graph must record each cast of a weight, and not reuse an earlier one.
    return torch.autocast(device.type, dtype if mixed else None, mixed, cache_enabled=False)


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """On a GPU, does the work on a new stream, in order with what comes before and after."""
    if device.type != "cuda":
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


class Deferred:
    """Puts off reading results from a GPU, and then reads them without waiting for later work."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(priority=-1) if device.type == "cuda" else None
        self.lag = 0 if self._stream is None else 1
        """How many reads are worth putting off."""

    def __call__(self, read: Callable[[], T]) -> Callable[[], T]:
        """`read` uses what has been queued so far, and must end by copying to the host."""
        stream = self._stream
        if stream is None:
            return read
        is_done = torch.cuda.current_stream().record_event()

        def read_later() -> T:
            stream.wait_event(is_done)
            with torch.cuda.stream(stream):
                return read()

        return read_later
