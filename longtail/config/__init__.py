"""detectron2's config with this project's keys: reading it, checking it, and its stages."""

from longtail.config.defaults import get_cfg
from longtail.config.keys import add_check, add_keys
from longtail.config.loading import (
    apply_overrides,
    as_dict,
    editable_copy,
    flatten,
    from_dict,
    load_config,
    set_key,
)
from longtail.config.stages import Stage, stages_of
from longtail.config.validation import validate

__all__ = [
    "Stage",
    "add_check",
    "add_keys",
    "apply_overrides",
    "as_dict",
    "editable_copy",
    "flatten",
    "from_dict",
    "get_cfg",
    "load_config",
    "set_key",
    "stages_of",
    "validate",
]
