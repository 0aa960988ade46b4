"""Tensors within tuples, lists and dicts."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


def map_tensors(function: Callable[[Tensor], Any], nested: T) -> T:
    """The same structure, with `function` applied to each tensor in it."""
    value: Any = nested
    if isinstance(value, Tensor):
        value = function(value)
    elif isinstance(value, dict):
        value = {key: map_tensors(function, inner) for key, inner in value.items()}
    elif isinstance(value, tuple | list):
        items = [map_tensors(function, inner) for inner in value]
        value = getattr(value, "_make", type(value))(items)
    return value


def tensors_in(nested: object) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, nested)
    return tensors
