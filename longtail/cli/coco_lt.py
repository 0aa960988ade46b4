"""Build a long-tailed COCO-LT training split from COCO's."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from longtail.cli.arguments import at_least


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("annotations", type=Path, help="COCO's instances_train2017.json")
    add("--output", type=Path, required=True, metavar="FILE")
    add("--seed", type=at_least(0), default=0)


def run(args: Namespace) -> None:
    from longtail.data.coco_lt import build_coco_lt

    images, instances = build_coco_lt(args.annotations, args.output, args.seed)
    print(f"{args.output} has {instances:,} instances in {images:,} images.")
