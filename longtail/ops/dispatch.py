"""Choosing between an op's plain form and its Triton form, and its precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

_choice: ContextVar[object] = ContextVar("use_kernels", default=False)


@contextmanager
def use_kernels(choice: object) -> Iterator[None]:
    """True for the Triton forms, False for the plain ones, or an object that has forms of its own.

    The default is False, so that no kernel runs until the fast path has checked it.
    """
    token = _choice.set(choice)
    try:
        yield
    finally:
        _choice.reset(token)


def chosen_kernels() -> Any:
    """What has the forms to call in place of the plain ones, or False."""
    choice = _choice.get()
    return import_module("longtail.ops.kernels") if choice is True else choice


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """A GPU's compute capability. Other devices have none."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def runs_triton(device: torch.device) -> bool:
    return capability(device) >= (7, 0) and find_spec("triton") is not None


def no_autocast(x: torch.Tensor) -> torch.autocast:
    """Within it, ops on `x`'s device compute in the types of their inputs."""
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)
