"""The keys and checks that components and plug-ins add to the config."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from detectron2.config import CfgNode, get_cfg

Check = Callable[[CfgNode], Iterable[str]]
"""Yields one sentence, which names the key, for each thing that is wrong with a stage's config."""

ADDED_KEYS: dict[str, Any] = {}
ADDED_CHECKS: dict[str, Check] = {}


def add_keys(defaults: Mapping[str, Any]) -> None:
    """Adds dotted keys to every config that is loaded from now on. A default sets its key's type.

    They work in yaml, on the command line, in stages and in checkpoints.
    """
    for key, default in defaults.items():
        if not re.fullmatch(r"\w+(\.\w+)*", key):
            raise ValueError(f"{key!r} is not a dotted key, such as MODEL.MY_HEAD.DEPTH.")
        if isinstance(default, Mapping):
            add_keys({f"{key}.{name}": inner for name, inner in default.items()})
        elif not isinstance(default, bool | int | float | str | list | tuple):
            raise ValueError(f"The default of {key} must be a number, a bool, text or a list.")
        elif key not in ADDED_KEYS and _is_taken(key):
            raise ValueError(f"{key} cannot be added: the config already has it, or a part of it.")
        else:
            ADDED_KEYS[key] = default


def add_check(check: Check) -> Check:
    """A decorator for a function that checks each stage's config, before any work is done."""
    ADDED_CHECKS[f"{check.__module__}.{check.__qualname__}"] = check
    return check


def with_added_keys(cfg: CfgNode) -> CfgNode:
    for key, default in ADDED_KEYS.items():
        *parents, name = key.split(".")
        node = cfg
        for parent in parents:
            node = node.setdefault(parent, CfgNode())
        node[name] = default
    return cfg.clone()


def _is_taken(key: str) -> bool:
    node = with_added_keys(get_cfg())
    for name in key.split("."):
        if not isinstance(node, CfgNode):
            return True
        if name not in node:
            return False
        node = node[name]
    return True
