"""Export a trained model, for unmodified detectron2 or for ONNX runtimes."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="such as a run's model_final.pth")
    add("--output", type=Path, required=True, metavar="DIR")
    add(
        "--format", choices=("detectron2", "onnx"), default="detectron2", help="default %(default)s"
    )
    add("--picture", help="to check the export on; default: a generated one")
    add(
        "--set",
        nargs=2,
        action="extend",
        default=[],
        metavar=("KEY", "VALUE"),
        help="override a key of the checkpoint's config",
    )


def run(args: Namespace) -> None:
    from longtail.export import export

    compared = export(args.checkpoint, args.output, args.format, args.picture, args.set)
    print(f"{args.output} has the export. It agrees with the source on {compared} detections.")
