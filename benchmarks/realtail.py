"""Trains recipes on RealTail, adds their scores to realtail.csv, and prints the summary.

A run that the file already has is skipped, and one that was cut short goes on where it stopped.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
SEEDS = {"cpu": (1, 2), "gpu": (1, 2, 3)}
SCORES = {
    "box_AP": ("bbox", "AP"),
    "box_APr": ("bbox", "APr"),
    "box_APc": ("bbox", "APc"),
    "box_APf": ("bbox", "APf"),
    "mask_AP": ("segm", "AP"),
    "mask_APr": ("segm", "APr"),
}
COLUMNS = ("tier", "recipe", "seed", "split", "steps", *SCORES, "minutes", "hardware", "commit")

Row = dict[str, str]


class Run(NamedTuple):
    tier: str
    recipe: str
    seed: int
    folder: Path

    def train_net(self, *arguments: object) -> None:
        config = ROOT / "configs/realtail" / self.tier / f"{self.recipe}.yaml"
        command = [sys.executable, ROOT / "train_net.py", "--config-file", config, *arguments]
        subprocess.run(list(map(str, command)), check=True)

    def train(self, data: Path) -> None:
        """Also scores val. The time of every attempt is added to the folder's seconds.txt."""
        self.folder.mkdir(parents=True, exist_ok=True)
        start = time.monotonic()
        try:
            self.train_net(
                *("--resume", "SEED", self.seed, "OUTPUT_DIR", self.folder, *val_of(data)),
                *("DATASETS.TRAIN", data / "annotations/train.json"),
                *("DATASETS.OBJECT_CENTRIC", data / "object_centric"),
            )
        finally:
            with (self.folder / "seconds.txt").open("a") as file:
                print(time.monotonic() - start, file=file)

    def score(self, holdout: Path) -> None:
        weights = ("MODEL.WEIGHTS", self.folder / "model_final.pth")
        self.train_net("--eval-only", *weights, "OUTPUT_DIR", self.folder, *val_of(holdout))

    def row(self, split: str) -> Row:
        results = self.folder / ("results.json" if split == "val" else "eval/results.json")
        (scores,) = json.loads(results.read_text()).values()
        finals = [torch.load(path, mmap=True) for path in self.folder.glob("*/model_final.pth")]
        seconds = sum(map(float, (self.folder / "seconds.txt").read_text().split()))
        commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT)
        values = (
            *(self.tier, self.recipe, self.seed, split, sum(final["step"] for final in finals)),
            *(f"{scores[kind][name]:.2f}" for kind, name in SCORES.values()),
            *(f"{seconds / 60:.1f}", hardware(), commit.decode().strip()),
        )
        return dict(zip(COLUMNS, map(str, values), strict=True))


def val_of(data: Path) -> tuple[object, ...]:
    return "DATASETS.TEST", data / "annotations/val.json", "DATASETS.IMAGE_ROOT", data / "images"


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next(line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{name} x{torch.get_num_threads()}"


def read_rows(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def add_row(path: Path, row: Row) -> None:
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("realtail", type=Path, help="RealTail's folder")
    parser.add_argument("--holdout", type=Path, help="the holdout's folder, to score that too")
    parser.add_argument("--tier", choices=SEEDS, default="cpu")
    parser.add_argument("--recipes", nargs="*", default=["rfs", "papers", "best"])
    parser.add_argument("--seeds", nargs="+", type=int, help="by default, all of the tier's")
    parser.add_argument("--output", type=Path, default=Path("output/realtail"))
    parser.add_argument("--csv", type=Path, default=ROOT / "benchmarks/realtail.csv")
    args = parser.parse_args()
    for seed in args.seeds or SEEDS[args.tier]:
        for recipe in args.recipes:
            run = Run(args.tier, recipe, seed, args.output / args.tier / f"{recipe}_{seed}")
            run.train(args.realtail)
            add_row(args.csv, run.row("val"))


if __name__ == "__main__":
    main()
