"""Finding a component by the name that a config gives it."""

from collections.abc import Iterable
from typing import Any

from longtail.errors import UserError, suggestion


def find(registry: Iterable[tuple[str, Any]], name: str, key: str) -> Any:
    """The component `name` of a detectron2 `Registry`. `key` is the config key that names it."""
    known = dict(registry)
    if name in known:
        return known[name]
    hint = suggestion(name, known) or f" It may be {', '.join(known)}."
    raise UserError(
        f"{key} cannot be {name}.{hint} If a plug-in registers {name}, import that plug-in first."
    )
