"""Label object-centric images with a trained detector, for a mosaic stage to read.

A stopped job continues from where it was when the same command is given again.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from longtail.cli.arguments import add_checkpoint_argument
from longtail.names import PSEUDO_LABEL_METHODS


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_checkpoint_argument(parser)
    add("images", metavar="DIR", help="a folder with one folder a class")
    add("--output", type=Path, required=True, metavar="FILE", help="the COCO-format file to write")
    methods = "; ".join(f"{name} ({meaning})" for name, meaning in PSEUDO_LABEL_METHODS.items())
    add(
        "--method",
        choices=PSEUDO_LABEL_METHODS,
        default="calibrated-relabelled",
        metavar="NAME",
        help=f"default %(default)s: {methods}",
    )
    add("opts", nargs="*", metavar="KEY VALUE", help="overrides of the checkpoint's config")


def run(args: Namespace) -> None:
    from longtail.console import logger
    from longtail.data.object_centric import find_object_centric
    from longtail.inference.detector import Detector
    from longtail.mosaicos.pseudo_labels import LABELLING_OVERRIDES, check_output, label_images

    check_output(args.output)
    detector = Detector.load(args.checkpoint, [*LABELLING_OVERRIDES, *args.opts])
    cfg, classes = detector.cfg, detector.classes
    images = find_object_centric(
        [args.images], classes.categories, cfg.DATASETS.OBJECT_CENTRIC_EXCLUDE
    )
    logger.info(images.coverage(classes.names))
    label_images(detector.model, cfg, classes, images, args.method, args.output)
