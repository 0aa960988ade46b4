"""Export a trained model, for unmodified detectron2 or for ONNX runtimes."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from longtail.cli.arguments import add_checkpoint_argument, add_set_option


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_checkpoint_argument(parser)
    add("--output", type=Path, required=True, metavar="DIR")
    add(
        "--format",
        choices=("detectron2", "onnx"),
        help="default: detectron2, or onnx for a model with a refiner",
    )
    add(
        "--picture",
        metavar="IMAGE",
        help="to check the export on; default: a generated one",
    )
    add_set_option(parser)


def run(args: Namespace) -> None:
    from longtail.export import export

    compared = export(args.checkpoint, args.output, args.format, args.picture, args.set)
    print(f"{args.output} has the export. It agrees with the source on {compared} detections.")
