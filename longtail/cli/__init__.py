"""The `longtail` command. A subcommand imports what it needs only once it runs."""

import argparse
from collections.abc import Sequence

from longtail.cli import (
    add_classes,
    check,
    coco_lt,
    doctor,
    export,
    mosaic,
    predict,
    pseudo_label,
    report,
    score,
    train,
)
from longtail.cli.reporting import reporting

COMMANDS = {
    "train": train,
    "check": check,
    "score": score,
    "predict": predict,
    "add-classes": add_classes,
    "report": report,
    "export": export,
    "pseudo-label": pseudo_label,
    "mosaic": mosaic,
    "coco-lt": coco_lt,
    "doctor": doctor,
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("longtail", description="Detectors for mostly rare classes.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").splitlines()[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    args, rest = parser.parse_known_args(arguments)
    if rest and (not hasattr(args, "opts") or rest[0].startswith("--")):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # KEY VALUE pairs may stand on both sides of a flag
        args.opts += rest
    with reporting():
        COMMANDS[args.command].run(args)
