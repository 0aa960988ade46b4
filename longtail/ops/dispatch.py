"""Choosing between an op's plain form and its Triton form."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

_choice: ContextVar[bool | None] = ContextVar("use_kernels", default=None)


@contextmanager
def use_kernels(choice: bool | None) -> Iterator[None]:
    """Forces the Triton forms or the plain ones. None takes Triton wherever it runs."""
    token = _choice.set(choice)
    try:
        yield
    finally:
        _choice.reset(token)


def kernels_for(device: torch.device) -> ModuleType | None:
    """The `kernels` package, if its forms are the ones to use."""
    choice = _choice.get()
    wanted = _runs_triton(device) if choice is None else choice
    return import_module("longtail.ops.kernels") if wanted else None


@cache
def _runs_triton(device: torch.device) -> bool:
    if device.type != "cuda" or find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= (7, 0)
