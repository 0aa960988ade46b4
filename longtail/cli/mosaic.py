"""Write mosaics and a COCO-format file of their boxes, for use in other frameworks."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from longtail.cli.arguments import at_least
from longtail.names import FIXED_BOXES


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="folders with one folder a class, or a pseudo-label file",
    )
    add("--output", type=Path, required=True, metavar="DIR")
    add(
        "--classes",
        type=Path,
        metavar="DATASET",
        help="take the classes and ids from this dataset",
    )
    add("--count", type=at_least(1), help="default: enough to use each image once")
    add("--grid", type=at_least(1), nargs=2, default=(2, 2), metavar=("ROWS", "COLUMNS"))
    add("--same-class", action="store_true", help="make each mosaic of one class")
    add("--boxes", choices=FIXED_BOXES, default="fixed", help="six boxes an image, or one")
    add("--crop", type=float, default=0.8, help="the side of the five smaller boxes (%(default)s)")
    add("--size", type=at_least(0), default=0, help="the short side; default: enlarge no image")
    add("--seed", type=at_least(0), default=0)


def run(args: Namespace) -> None:
    from longtail.mosaicos.mosaic_files import open_tiles, write_mosaics

    tiles, categories, images = open_tiles(args.sources, args.classes, args.boxes, args.crop)
    settings = {
        "same_class": args.same_class,
        "side": args.size,
        "seed": args.seed,
        "count": args.count,
        "inputs": [*args.sources, *images, *([args.classes] if args.classes else [])],
    }
    count = write_mosaics(tiles, categories, args.output, grid=tuple(args.grid), **settings)
    print(f"{args.output} has {count:,} mosaics, annotations.json and preview.jpg.")
