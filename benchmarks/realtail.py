"""Trains recipes on RealTail, adds their scores to realtail.csv, and prints the summary.

A finished run is not repeated, and one that was cut short goes on where it stopped.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from measure import cpu_name

from longtail.console import table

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
KEY = ("tier", "recipe", "seed", "split")
COLUMNS = (*KEY, "steps", *SCORES, "minutes", "hardware", "commit")

Row = dict[str, str]


class Run(NamedTuple):
    tier: str
    recipe: str
    seed: int
    folder: Path

    def train_net(self, *arguments: object) -> None:
        config = config_of(self.tier, self.recipe)
        command = [sys.executable, ROOT / "train_net.py", "--config-file", config, *arguments]
        if status := subprocess.call(list(map(str, command))):
            sys.exit(status)

    def train(self, data: Path) -> None:
        """Also scores val. The time of every attempt is added to the folder's seconds.txt."""
        self.folder.mkdir(parents=True, exist_ok=True)
        start = time.monotonic()
        try:
            own = ("SEED", self.seed, "OUTPUT_DIR", self.folder)
            self.train_net("--resume", *own, *train_of(data), *val_of(data))
        finally:
            with (self.folder / "seconds.txt").open("a") as file:
                print(time.monotonic() - start, file=file)

    def score(self, holdout: Path) -> None:
        weights = ("MODEL.WEIGHTS", self.folder / "model_final.pth")
        self.train_net("--eval-only", *weights, "OUTPUT_DIR", self.folder, *val_of(holdout))

    def results(self, split: str) -> Path:
        return self.folder / ("results.json" if split == "val" else "eval/results.json")

    def row(self, split: str) -> Row:
        (scores,) = json.loads(self.results(split).read_text()).values()
        finals = [torch.load(path, mmap=True) for path in self.folder.glob("*/model_final.pth")]
        seconds = sum(map(float, (self.folder / "seconds.txt").read_text().split()))
        commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT)
        values = (
            *(self.tier, self.recipe, self.seed, split, sum(final["step"] for final in finals)),
            *(f"{scores[kind][name]:.2f}" for kind, name in SCORES.values()),
            *(f"{seconds / 60:.1f}", hardware(), commit.decode().strip()),
        )
        return dict(zip(COLUMNS, map(str, values), strict=True))


def config_of(tier: str, recipe: str) -> Path:
    return ROOT / "configs/realtail" / tier / f"{recipe}.yaml"


def train_of(data: Path) -> tuple[object, ...]:
    scenes, object_centric = data / "annotations/train.json", data / "object_centric"
    return "DATASETS.TRAIN", scenes, "DATASETS.OBJECT_CENTRIC", object_centric


def val_of(data: Path) -> tuple[object, ...]:
    return "DATASETS.TEST", data / "annotations/val.json", "DATASETS.IMAGE_ROOT", data / "images"


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{cpu_name()} x{torch.get_num_threads()}"


def key_of(row: Row) -> tuple[str, ...]:
    return tuple(row[column] for column in KEY)


def read_rows(path: Path) -> dict[tuple[str, ...], Row]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {key_of(row): row for row in csv.DictReader(lines)}


def write_row(path: Path, row: Row) -> None:
    """In place of any earlier one of its tier, recipe, seed and split."""
    rows = read_rows(path) | {key_of(row): row}
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[key] for key in sorted(rows))


def summary(path: Path) -> str:
    """Each score's mean over the seeds, with half its range."""
    groups = defaultdict(list)
    for row in read_rows(path).values():
        groups[row["tier"], row["split"], row["recipe"]].append(row)

    def spread(values: list[float]) -> str:
        half = f" ± {(max(values) - min(values)) / 2:.2f}" if len(values) > 1 else ""
        return f"{mean(values):.2f}{half}"

    lines = [
        [*names, len(rows), *(spread([float(row[score]) for row in rows]) for score in SCORES)]
        for names, rows in sorted(groups.items())
    ]
    return table(["tier", "split", "recipe", "seeds", *SCORES], lines, labels=3)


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
    for data in filter(None, (args.realtail, args.holdout)):
        if not (data / "annotations/val.json").is_file():
            parser.error(f"{data} has no annotations/val.json")
    for recipe in args.recipes:
        if not config_of(args.tier, recipe).is_file():
            parser.error(f"there is no recipe {config_of(args.tier, recipe)}")
    for seed in args.seeds or SEEDS[args.tier]:
        for recipe in args.recipes:
            run = Run(args.tier, recipe, seed, args.output / args.tier / f"{recipe}_{seed}")
            jobs = {"val": (run.train, args.realtail), "holdout": (run.score, args.holdout)}
            for split, (job, data) in jobs.items():
                if not data:
                    continue
                if is_new := not run.results(split).exists():
                    job(data)
                if is_new or (args.tier, recipe, str(seed), split) not in read_rows(args.csv):
                    write_row(args.csv, run.row(split))
    print(summary(args.csv))


if __name__ == "__main__":
    main()
