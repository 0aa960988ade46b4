"""Check that this installation and this machine can train. Needs no data, weights or network."""

import sys
from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    """It has none."""


def run(args: Namespace) -> None:
    from longtail.doctor import examine

    if not examine():
        sys.exit(1)
