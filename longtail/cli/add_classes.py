"""Teach a trained model more classes, from plain photos or a few annotated images."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from longtail.cli.arguments import add_checkpoint_argument, add_set_option


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_checkpoint_argument(parser)
    add("--output", type=Path, required=True, metavar="DIR")
    add(
        "--object-centric",
        nargs="+",
        default=(),
        metavar="DIR",
        help="folders with one folder of photos for each class",
    )
    add("--annotations", default="", metavar="DATASET", help="may leave known classes unlabelled")
    add("--images", default="", metavar="DIR", help="where the annotated images are, if apart")
    add_set_option(parser)


def run(args: Namespace) -> None:
    from longtail.checkpoint.weight_files import FINAL
    from longtail.inference.detector import Detector
    from longtail.outputs import Outputs

    detector, path = Detector.load(args.checkpoint, args.set), args.output / FINAL
    Outputs(args.output, "add-classes", inputs=[detector.origin.source]).check([path])
    taught = detector.add_classes(args.object_centric, args.annotations, args.images)
    taught.save(args.output)
    print(f"{path} has {len(taught.classes):,} classes.")
