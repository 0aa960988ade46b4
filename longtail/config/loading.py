"""Reading yaml files and command-line overrides into a config."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from longtail.config.caps import keep_chosen_caps
from longtail.config.defaults import get_cfg
from longtail.config.keys import ADDED_KEYS
from longtail.config.values import coerce
from longtail.errors import UserError, some, suggestion

_PACKAGE = Path(__file__).parents[1]
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def recipes() -> list[str]:
    """The names of the shipped configs."""
    paths = (path.relative_to(RECIPES).with_suffix("") for path in RECIPES.rglob("*.yaml"))
    return sorted(path.as_posix() for path in paths)


def load_config(name: str, overrides: Sequence[Any] = ()) -> CfgNode:
    """`name` is a yaml file or a shipped recipe, and `overrides` are KEY VALUE KEY VALUE ..."""
    cfg = get_cfg()
    _merge_file(cfg, _find(name, Path()), ())
    return apply_overrides(cfg, overrides)


def editable_copy(cfg: CfgNode) -> CfgNode:
    """A clone that is not frozen."""
    copy = cfg.clone()
    copy.defrost()
    return copy


def apply_overrides(cfg: CfgNode, overrides: Sequence[Any]) -> CfgNode:
    if len(overrides) % 2:
        raise UserError(f"Overrides are KEY VALUE pairs, and {overrides[-1]!r} has no value.")
    chosen: list[str] = []
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        if key.startswith("STAGES.") and key.split(".")[1] not in cfg.STAGES and key.count(".") > 1:
            known = ", ".join(cfg.STAGES) or "none"
            raise UserError(f"{key} names no stage of this config. It has: {known}.")
        chosen += set_key(cfg, key, value)
    keep_chosen_caps(cfg, chosen)
    return cfg


def set_key(cfg: CfgNode, key: str, value: Any) -> list[str]:
    """Sets a dotted key. A mapping sets the keys within it, and leaves the others.

    Returns the keys that it set outside STAGES.
    """
    path = key.split(".")
    if path[0] == "STAGES":
        _set_stage_key(cfg.STAGES, path[1:], value)
        return []
    leaves = dict(_leaves(key, value))
    for leaf, typed in leaves.items():
        *parents, name = leaf.split(".")
        node = cfg
        for parent in parents:
            node = node.setdefault(parent, CfgNode())
        node[name] = typed
    return list(leaves)


def _set_stage_key(stages: CfgNode, path: list[str], value: Any) -> None:
    if len(path) < 2 and isinstance(value, str):
        value = None if value in ("None", "()") else _parse_yaml(value, "STAGES")
    if not path:
        if value and not isinstance(value, Mapping):
            raise UserError("STAGES must map each stage's name to its overrides, in order.")
        if not value:
            stages.clear()
        for name, overrides in (value or {}).items():
            _set_stage_key(stages, [str(name)], overrides)
        return
    name, *inner = path
    if not re.fullmatch(r"\w[\w-]*", name) or name == "eval":
        raise UserError(f"STAGES: {name!r} cannot name a stage's folder.")
    if value is False and not inner:
        stages.pop(name, None)
        return
    settings = {".".join(inner): value} if inner else value or {}
    if not isinstance(settings, Mapping):
        raise UserError(f"STAGES.{name} must be a set of keys, or False to leave the stage out.")
    stage = stages.setdefault(name, CfgNode())
    try:
        for key, setting in settings.items():
            if str(key).startswith("STAGES"):
                raise UserError("A stage cannot have STAGES.")
            set_key(stage, str(key), setting)
    except UserError as error:
        raise UserError(f"Stage {name}: {error}") from error


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    defaults = _defaults()
    if key in defaults:
        yield key, coerce(key, value, defaults[key])
    elif not any(known.startswith(key + ".") for known in defaults):
        while isinstance(value, Mapping) and value:  # a whole key finds a better suggestion
            inner, value = next(iter(value.items()))
            key += f".{inner}"
        elsewhere = [known for known in defaults if known.endswith("." + key.upper())]
        hint = f" Did you mean {elsewhere[0]}?" if elsewhere else suggestion(key, defaults)
        raise UserError(f"There is no key {key}.{hint}")
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(f"{key}.{name}", inner)
    elif isinstance(value, str) and value.startswith("{"):  # from the command line
        yield from _leaves(key, _parse_yaml(value, key))
    elif value is not None:
        raise UserError(f"{key} is a set of keys, and cannot be {value!r}.")


def _defaults() -> dict[str, Any]:
    return _stock_defaults() | ADDED_KEYS


@cache
def _stock_defaults() -> dict[str, Any]:
    return {key: value for key, value in flatten(get_cfg()).items() if key not in ADDED_KEYS}


def _find(name: str, folder: Path) -> Path:
    """A file, from `folder` if its path is relative, or else a recipe."""
    recipe = RECIPES / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    for path in (folder / Path(name).expanduser(), recipe):
        if path.is_file():
            return path
    raise UserError(f"There is no file or recipe {name}.{suggestion(name, recipes())}")


def _merge_file(cfg: CfgNode, path: Path, children: tuple[Path, ...]) -> None:
    if path.resolve() in children:
        raise UserError(f"{path} is its own _BASE_.")
    if path.suffix == ".py":
        raise UserError(
            f"{path} is Python, as detectron2's LazyConfig files and MMDetection's configs are. "
            "longtail needs a yaml config. Start one from a recipe, as with `_BASE_: own_data`."
        )
    content = _parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must be a yaml mapping of keys to values.")
    if any(key.endswith("._target_") for key in flatten(content)):
        raise UserError(
            f"{path} is a LazyConfig saved as yaml. longtail needs a config of detectron2's "
            "upper-case keys. Start one from a recipe, as with `_BASE_: own_data`."
        )
    try:
        for base in coerce("_BASE_", content.pop("_BASE_", None), ()):
            _merge_file(cfg, _find(base, path.parent), (*children, path.resolve()))
        keys = [leaf for key, value in content.items() for leaf in set_key(cfg, str(key), value)]
        if not path.resolve().is_relative_to(RECIPES.resolve()):
            keep_chosen_caps(cfg, keys)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, where yaml would silently drop the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value} is given twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _PythonTag(Exception):
    """Holds the tag's name and its line."""


def _as_list(loader: "_Loader", node: Any) -> list[Any]:
    return loader.construct_sequence(node)


def _refuse_python(_: yaml.SafeLoader, name: str, node: yaml.Node) -> None:
    raise _PythonTag(name, node.start_mark.line + 1)


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _refuse_python)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _as_list)


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except _PythonTag as error:
        name, line = error.args
        raise UserError(
            f"{source} has Python code on line {line} (!!python/{name}), as some of detectron2's "
            "configs do. longtail runs no code from a config: write the value out in plain yaml."
        ) from error
    except yaml.YAMLError as error:
        raise UserError(f"{source} is not valid yaml: {error}") from error


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value by its dotted key."""
    values: dict[str, Any] = {}
    for name, value in node.items():
        key = f"{prefix}{name}"
        values |= flatten(value, key + ".") if isinstance(value, Mapping) else {key: value}
    return values


def as_dict(value: Any) -> Any:
    """A config in plain types, which yaml and a weights-only `torch.load` accept."""
    if isinstance(value, Mapping):
        return {name: as_dict(inner) for name, inner in value.items()}
    return [as_dict(inner) for inner in value] if isinstance(value, list | tuple) else value


def from_dict(values: Mapping[str, Any]) -> CfgNode:
    """The config that `as_dict` saved. Keys added since then have their defaults."""
    cfg = get_cfg()
    known = _defaults()
    stages = values.get("STAGES") or {}
    saved = [key for each in (values, *stages.values()) for key in flatten(each)]
    if unknown := [key for key in saved if key not in known and not key.startswith("STAGES.")]:
        raise UserError(
            f"The saved config has keys that a plug-in added: {some(sorted(set(unknown)))}. Import "
            "that plug-in first, or run the command through the script that trained the model."
        )
    for key, value in values.items():
        set_key(cfg, key, value)
    return cfg
