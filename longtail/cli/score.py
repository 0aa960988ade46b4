"""Score a results file against annotations."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from longtail.cli.arguments import at_least
from longtail.names import EXTRA_METRICS


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("annotations", metavar="DATASET", help="the ground truth: its val split, or PATH:SPLIT")
    add("results", type=Path, help="a COCO results file, or the predictions.json of predict")
    add("--images", default="", metavar="DIR", help="where a YOLO dataset's images are, if apart")
    add("--json", action="store_true", help="print every figure as JSON, per-class AP included")
    add("--train", metavar="DATASET", help="the training set, to find the rare classes")
    add(
        "--max-detections",
        type=at_least(1),
        metavar="N",
        help="instead of LVIS's 300 or COCO's 100",
    )
    add(
        "--metrics",
        nargs="+",
        choices=EXTRA_METRICS,
        default=(),
        help="fixed and pool need results that were not capped by image",
    )
    add(
        "--count-bins",
        nargs="+",
        type=int,
        default=(),
        metavar="N",
        help="AP by training instances; COCO-LT's edges are 20 400 8000",
    )


def run(args: Namespace) -> None:
    from longtail.console import logger
    from longtail.data.cache import load_store
    from longtail.data.datasets import count_classes
    from longtail.data.formats import split_name
    from longtail.evaluation.protocol import Protocol
    from longtail.evaluation.results import read_results
    from longtail.evaluation.scoring import Scorer, format_scores

    name = split_name(args.annotations, "val", args.images)
    if name != args.annotations:
        logger.info(f"Scoring against {name}.")
    store, classes = load_store(name, args.images), None
    if args.train:
        train = split_name(args.train, "train", args.images)
        classes = count_classes([load_store(train, args.images)])
    protocol = Protocol.of(store, args.max_detections)
    scorer = Scorer(store, protocol, classes, args.metrics, sorted(args.count_bins))
    scores = scorer(read_results(args.results, store))
    if args.json:
        logger.info(str(protocol))
        print(json.dumps(scores, indent=1))
    else:
        print(f"{protocol}\n{format_scores({'': scores})}")
