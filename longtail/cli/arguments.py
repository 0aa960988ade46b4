"""Arguments and checks that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from longtail.errors import UserError


def at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return number


def add_set_option(parser: ArgumentParser) -> None:
    meaning, names = "override a key of the checkpoint's config", ("KEY", "VALUE")
    parser.add_argument("--set", nargs=2, action="extend", default=[], metavar=names, help=meaning)


def refuse_to_overwrite(path: Path) -> None:
    if path.exists():
        raise UserError(f"{path} exists. Remove it, or choose another --output.")
