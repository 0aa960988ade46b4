"""Detect objects in pictures with a trained model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from longtail.cli.arguments import add_set_option
from longtail.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="such as a run's model_final.pth")
    add("inputs", nargs="+", metavar="INPUT", help="pictures, folders or quoted patterns")
    add("--output", type=Path, required=True, metavar="DIR")
    add("--threshold", type=float, default=0.3, help="the least score that is drawn (%(default)s)")
    add("--no-pictures", action="store_true", help="write only predictions.json")
    add_set_option(parser)


def run(args: Namespace) -> None:
    from longtail.inference.detector import Detector
    from longtail.inference.predict import find_inputs, predict

    paths = find_inputs(args.inputs, args.output)
    detector = Detector.load(args.checkpoint, args.set)
    args.output.mkdir(parents=True, exist_ok=True)
    if skipped := predict(
        detector, paths, args.output, None if args.no_pictures else args.threshold
    ):
        raise UserError(
            f"{skipped:,} of the {len(paths):,} pictures could not be read, and were skipped."
        )
