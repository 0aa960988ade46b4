"""Look a dataset over: its classes, what had to be repaired, and what is wrong."""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from longtail.console import printable


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("annotations", metavar="DATASET", help="a file, folder or zip: COCO, YOLO, VOC or LabelMe")
    add("--images", type=Path, metavar="DIR", help="where its images are, if they are not with it")
    add("--object-centric", action="append", default=[], metavar="DIR", help="one folder per class")
    add("--json", action="store_true", help="print the findings as JSON")


def run(args: Namespace) -> None:
    from longtail.check import check

    findings = check(args.annotations, args.images, args.object_centric)
    print(json.dumps(asdict(findings), indent=1) if args.json else printable(str(findings)))
    if findings.faults:
        sys.exit(1)
