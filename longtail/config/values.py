"""Values as people type them, turned into the type that their key has."""

import math
import re
from ast import literal_eval
from contextlib import suppress
from typing import Any

from longtail.errors import UserError

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}

# Numbers that also take one word.
_NUMBER_OR = {
    "DATALOADER.REPEAT_THRESHOLD": "auto",
    "INPUT.MAX_SIZE_TEST": "auto",
    "INPUT.MAX_SIZE_TRAIN": "auto",
    "INPUT.MOSAIC.SHARE": "auto",
    "INPUT.OBJECT_CENTRIC_SIZE": "auto",
    "SOLVER.MAX_ITER": "auto",
    "SOLVER.WEIGHT_DECAY_BIAS": None,
}
# Keys whose default does not show their type.
_EXAMPLES: dict[str, Any] = {
    "DATALOADER.REPEAT_THRESHOLD": 0.0,
    "SOLVER.WEIGHT_DECAY_BIAS": 0.0,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[0.0]],
    "MODEL.PROPOSAL_GENERATOR.MIN_SIZE": 0.0,
    "TEST.COUNT_BINS": (0,),
    "TEST.EXPECTED_RESULTS": [[""]],
}


def coerce(key: str, value: Any, default: Any) -> Any:
    if key in _NUMBER_OR and str(value) == str(_NUMBER_OR[key]):
        return _NUMBER_OR[key]
    return _like(key, value, _EXAMPLES.get(key, default))


def _like(key: str, value: Any, example: Any) -> Any:
    if isinstance(example, tuple | list):
        item = example[0] if example else ""
        return type(example)(_like(key, part, item) for part in _items(value))
    kind = type(example)
    if kind is str and not isinstance(value, dict | list | tuple):
        return "" if value is None else _unquoted(str(value))
    if kind is bool:
        text = str(value).lower()
        if text in _TRUTH or text in ("0", "1"):
            return _TRUTH.get(text, text == "1")
    elif not isinstance(value, bool):
        with suppress(ValueError, TypeError, OverflowError):
            number = float(value)
            if kind is int and number == int(number):
                return int(value) if str(value).isdecimal() else int(number)
            if kind is float and not math.isnan(number):
                return number
    raise UserError(f"{key} must be {_NAMES[kind]}, not {value!r}.")


def _items(value: Any) -> list[Any]:
    """The items of a list, of a tuple in Python's notation with or without quotes, or of one."""
    if isinstance(value, tuple | list):
        return list(value)
    if not isinstance(value, str):
        return [] if value is None else [value]
    text = value.strip()
    if text[:1] + text[-1:] not in ("()", "[]"):
        if re.fullmatch(r"[\d.,\s]+\d", text):
            return text.split(",")
        return [text] if text else []
    try:
        return _items(literal_eval(text))
    except (ValueError, SyntaxError):
        return [part.strip() for part in text[1:-1].split(",") if part.strip()]


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
