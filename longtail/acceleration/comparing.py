"""Comparing a fast form of a function with its plain form, and leaving no trace of either."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.layers import FrozenBatchNorm2d
from torch import Tensor, nn

from longtail.structures.nested import map_tensors, tensors_in

# Errors are relative, in the Euclidean norm of a whole tensor. In half precision a fast form may
# also be a few times as far from the plain one as that is from float32.
TOLERANCE = 0.02
ROUNDING_ALLOWANCE = 3
_LOSS_SCALE = 2.0**14  # unscaled, a mean loss's gradients vanish in fp16, right or wrong


class Disagreement(Exception):
    """A fast form gave other numbers than the plain one."""


def describe(error: Exception) -> str:
    """In one line, for the log."""
    text = " ".join(str(error).split())[:300].rstrip(".")
    return text if isinstance(error, Disagreement) else f"{type(error).__name__}: {text}"


def running_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The buffers that a pass might change."""
    return {
        name: buffer
        for prefix, inner in module.named_modules()
        if not isinstance(inner, FrozenBatchNorm2d)
        for name, buffer in inner.named_buffers(prefix, recurse=False)
    }


class Snapshot:
    """The values of some buffers, and the random state."""

    def __init__(self, buffers: Mapping[str, Tensor], device: torch.device) -> None:
        self._buffers, self._device = buffers, device
        self._values = {name: buffer.clone() for name, buffer in buffers.items()}
        self._host_state = torch.get_rng_state()
        self._gpu_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def changes(self) -> dict[str, Tensor]:
        return {
            f"the update of {name}": buffer.double() - self._values[name].double()
            for name, buffer in self._buffers.items()
        }

    def restore(self) -> None:
        for name, buffer in self._buffers.items():
            buffer.copy_(self._values[name])
        torch.set_rng_state(self._host_state)
        if self._gpu_state is not None:
            torch.cuda.set_rng_state(self._gpu_state, self._device)


@contextmanager
def preserving(module: nn.Module, device: torch.device) -> Iterator[Snapshot]:
    """Undoes all changes to the module's statistics and to the random stream."""
    snapshot = Snapshot(running_buffers(module), device)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def relative_error(value: Tensor, expected: Tensor) -> float:
    """For integers and masks, the share of the nonzero entries that differ."""
    if value.shape != expected.shape:
        return torch.inf
    if not expected.is_floating_point():
        return float((value != expected).sum() / expected.count_nonzero().clamp(min=1))
    is_finite = expected.isfinite()  # an overflow in fp16 is the gradient scaler's to handle
    difference, size = (torch.where(is_finite, x, 0).float() for x in (value - expected, expected))
    return float((difference.norm() / (size.norm() + 1e-12)).nan_to_num(torch.inf))


def require_agreement(
    values: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerances: Mapping[str, float]
) -> None:
    for name, plain in expected.items():
        error = relative_error(values[name], plain) if name in values else torch.inf
        if error > tolerances[name]:
            raise Disagreement(f"{name} differs from the plain form's by {error:.1%}")


def compare(
    fast: Callable[..., Any], plain: Callable[..., Any], arguments: Sequence[Any], owner: nn.Module
) -> None:
    """Raises unless both give the same outputs, gradients and updates of `owner`'s buffers."""
    device = tensors_in(arguments)[0].device
    expected = _outcome(plain, arguments, owner, device)
    tolerances = dict.fromkeys(expected, TOLERANCE)
    if torch.is_autocast_enabled(device.type):
        widened = map_tensors(lambda x: x.float() if x.is_floating_point() else x, arguments)
        with torch.autocast(device.type, enabled=False):
            for name, exact in _outcome(plain, widened, owner, device).items():
                tolerances[name] += ROUNDING_ALLOWANCE * relative_error(expected[name], exact)
    require_agreement(_outcome(fast, arguments, owner, device), expected, tolerances)


def _outcome(
    function: Callable[..., Any], arguments: Sequence[Any], owner: nn.Module, device: torch.device
) -> dict[str, Tensor]:
    """All that one call computes, by name. Its backward pass starts from fixed random numbers."""
    arguments = map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), arguments)
    inputs = {f"input {n}": x for n, x in enumerate(tensors_in(arguments))}
    sources = {
        f"the gradient of {name}": source
        for name, source in (inputs | dict(owner.named_parameters())).items()
        if source.requires_grad
    }
    with preserving(owner, device) as snapshot:
        outputs = tensors_in(function(*arguments))
        outcome = {f"output {n}": x.detach() for n, x in enumerate(outputs)} | snapshot.changes()
        if differentiable := [x for x in outputs if x.requires_grad]:
            generator = torch.Generator(device).manual_seed(0)
            weights = [_output_gradient(x, generator) for x in differentiable]
            with torch.autocast(device.type, enabled=False):
                gradients = torch.autograd.grad(
                    differentiable, list(sources.values()), weights, allow_unused=True
                )
            outcome |= {n: g for n, g in zip(sources, gradients, strict=True) if g is not None}
    return outcome


def _output_gradient(output: Tensor, generator: torch.Generator) -> Tensor:
    if output.dim() == 0:
        return torch.full_like(output, _LOSS_SCALE)
    return torch.randn(output.shape, generator=generator, device=output.device).to(output.dtype)


def without_history(outputs: Any) -> Any:
    """Copies that need gradients where `outputs` do, and keep no activations alive."""
    return map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad).clone(), outputs)
