"""Argument checks that several commands share."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from longtail.errors import UserError


def at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return number


def refuse_to_overwrite(path: Path) -> None:
    if path.exists():
        raise UserError(f"{path} exists. Remove it, or choose another --output.")
