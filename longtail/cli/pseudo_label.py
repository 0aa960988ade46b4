"""Label object-centric pictures with a trained detector, for a mosaic stage to read.

A stopped job goes on from where it was when the same command is given again.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from longtail.names import PSEUDO_LABEL_METHODS


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="such as a run's model_final.pth")
    add("pictures", metavar="DIR", help="a folder with one folder a class")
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
    from longtail.inference.detector import Detector
    from longtail.mosaicos.object_centric import find_object_centric
    from longtail.mosaicos.pseudo_labels import LABELLING_OVERRIDES, label_images

    detector = Detector.load(args.checkpoint, [*LABELLING_OVERRIDES, *args.opts])
    cfg, classes = detector.cfg, detector.classes
    pictures = find_object_centric(
        [args.pictures], classes.categories, cfg.DATASETS.OBJECT_CENTRIC_EXCLUDE
    )
    logger.info(pictures.coverage(classes.names))
    label_images(detector.model, cfg, classes, pictures, args.method, args.output)
