"""Checking the Triton kernels against the plain ops, on the inputs that a real batch gives them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from longtail import ops
from longtail.acceleration.comparing import compare, describe
from longtail.structures.batch import Batch

_IMAGES = 2  # the plain ops need several times the kernels' memory


def kernel_fault(run: Callable[[Batch], object], batch: Batch) -> str | None:
    """Why the kernels that `run` uses cannot be trusted, or None if they can."""
    checker = _Checker()
    with ops.use_kernels(checker):
        run(batch.select(slice(_IMAGES)))
    return checker.fault


class _Checker:
    """Takes the kernels' place. It gives the plain op's result, so that the pass always ends."""

    fault: str | None = None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, getattr(ops, name))

    def _call(self, op: Callable[..., Any], *arguments: Any) -> Any:
        kernel, plain = (ops.use_kernels(choice)(op) for choice in (True, False))
        if self.fault is None:
            try:
                compare(kernel, plain, arguments, nn.Module())
            except Exception as error:
                self.fault = f"{op.__name__}: {describe(error)}"
        return plain(*arguments)
