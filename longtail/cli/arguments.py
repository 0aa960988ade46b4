"""Arguments that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable


def at_least(minimum: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < minimum:
            raise ArgumentTypeError(f"must be {minimum} or more")
        return int(text)

    return number


def add_checkpoint_argument(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a run's folder, or a file such as its model_final.pth")


def add_set_option(parser: ArgumentParser) -> None:
    meaning, names = "override a key of the checkpoint's config", ("KEY", "VALUE")
    parser.add_argument("--set", nargs=2, action="extend", default=[], metavar=names, help=meaning)
