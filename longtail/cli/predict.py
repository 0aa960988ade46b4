"""Detect objects in images and videos with a trained model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from longtail.cli.arguments import add_checkpoint_argument, add_set_option
from longtail.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_checkpoint_argument(parser)
    add("inputs", nargs="+", metavar="INPUT", help="images, videos, folders or quoted patterns")
    add("--output", type=Path, required=True, metavar="DIR")
    add(
        "--threshold",
        type=float,
        help="the minimum score to draw or label; default: the checkpoint's thresholds, or 0.3",
    )
    add("--no-pictures", action="store_true", help="draw no images or videos")
    add("--yolo", action="store_true", help="also write the detections as a YOLO dataset of boxes")
    add("--yolo-masks", action="store_true", help="the same, with polygons")
    add_set_option(parser)


def run(args: Namespace) -> None:
    from longtail.inference.detector import Detector
    from longtail.inference.predict import Predictor
    from longtail.inference.prediction_files import PredictionFiles

    files = PredictionFiles(
        args.inputs, args.output, draw=not args.no_pictures, yolo=args.yolo or args.yolo_masks
    )
    detector = Detector.load(args.checkpoint, args.set)
    if skipped := Predictor(detector, files, args.threshold, args.yolo_masks).run():
        total = len(files.images) + len(files.videos)
        raise UserError(f"{skipped:,} of the {total:,} inputs could not be read, and were skipped.")
