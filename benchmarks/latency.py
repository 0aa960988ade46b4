"""The time that trained models take for an image, from its file to its encoded masks.

No features are cached. The ratio is to the first model's time.
"""

import argparse
import time

from longtail import Detector
from longtail.console import table
from longtail.data.datasets import ImageFiles, load_dataset
from longtail.inference.batched import detect_all

WARM_UP_IMAGES = 4


def seconds_an_image(detector: Detector, images: ImageFiles, count: int) -> float:
    first = ImageFiles(images.name, images.paths[:count], images.sizes[:count])
    start = time.perf_counter()
    for _ in detect_all(detector.model, detector.cfg, first):
        pass
    return (time.perf_counter() - start) / len(first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("runs", nargs="+", help="runs' folders, or checkpoints")
    parser.add_argument("--images", default="", help="where the dataset's images are")
    parser.add_argument("--count", type=int, default=50, help="of its images")
    args = parser.parse_args()
    images, times = load_dataset(args.dataset, args.images), {}
    for run in args.runs:
        detector = Detector.load(run, ["DATALOADER.NUM_WORKERS", 0])
        seconds_an_image(detector, images, WARM_UP_IMAGES)
        times[run] = seconds_an_image(detector, images, args.count)
    rows = [[run, round(1000 * own), own / times[args.runs[0]]] for run, own in times.items()]
    print(table(["model", "ms an image", "ratio"], rows))


if __name__ == "__main__":
    main()
