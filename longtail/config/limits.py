"""The values that a key may have, for use in checks."""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from detectron2.config import CfgNode


class Limit(NamedTuple):
    wanted: str  # completes the sentence "KEY must be ..."
    holds: Callable[[Any], object]


def one_of(*choices: Any) -> Limit:
    return Limit(" or ".join(map(repr, choices)), lambda value: value in choices)


def some_of(*choices: str) -> Limit:
    return Limit(f"some of {', '.join(choices)}", lambda values: set(values) <= set(choices))


def numbers(count: int) -> Limit:
    wanted = "one number" if count == 1 else f"{count} numbers"
    return Limit(wanted, lambda values: len(values) == count)


FRACTION = Limit("from 0 to 1", lambda value: 0 <= value <= 1)
POSITIVE = Limit("above 0", lambda value: value == "auto" or value > 0)
NOT_NEGATIVE = Limit("0 or more", lambda value: value == "auto" or value >= 0)
RISING = Limit("rising", lambda values: list(values) == sorted(set(values)))


def violations(cfg: CfgNode, limits: Mapping[str, Limit], prefix: str = "") -> Iterator[str]:
    """One sentence for each dotted key, under `prefix`, whose value is outside its limit."""
    for name, (wanted, holds) in limits.items():
        key = f"{prefix}.{name}" if prefix else name
        value = reduce(getitem, key.split("."), cfg)
        if not holds(value):
            yield f"{key} must be {wanted}, not {value!r}."
