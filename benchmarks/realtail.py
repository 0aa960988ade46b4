"""Trains recipes on RealTail, adds their scores to realtail.csv, and prints the summary.

A finished run is not repeated, and one that was cut short goes on where it stopped.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from runs import ROOT, Results, circumstances, python, steps_of, timed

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


class Run(NamedTuple):
    tier: str
    recipe: str
    seed: int
    folder: Path

    @property
    def command(self) -> tuple[str, str, Path]:
        return "train_net.py", "--config-file", config_of(self.tier, self.recipe)

    def train(self, data: Path) -> None:
        """Also scores val."""
        own = ("SEED", self.seed, "OUTPUT_DIR", self.folder)
        timed(self.folder, *self.command, "--resume", *own, *train_of(data), *val_of(data))

    def score(self, holdout: Path) -> None:
        own = ("MODEL.WEIGHTS", self.folder / "model_final.pth", "OUTPUT_DIR", self.folder)
        python(*self.command, "--eval-only", *own, *val_of(holdout))

    def results(self, split: str) -> Path:
        return self.folder / ("results.json" if split == "val" else "eval/results.json")

    def row(self, split: str) -> dict[str, object]:
        (scores,) = json.loads(self.results(split).read_text()).values()
        return {
            **dict(zip(KEY, (self.tier, self.recipe, self.seed, split), strict=True)),
            "steps": steps_of(self.folder),
            **{column: scores[kind][name] for column, (kind, name) in SCORES.items()},
            **circumstances(self.folder),
        }


def config_of(tier: str, recipe: str) -> Path:
    """own_data is run as users get it."""
    folder = "configs" if recipe == "own_data" else f"configs/realtail/{tier}"
    return ROOT / folder / f"{recipe}.yaml"


def train_of(data: Path) -> tuple[object, ...]:
    return (
        *("DATASETS.TRAIN", data / "annotations/train.json"),
        *("DATASETS.OBJECT_CENTRIC", data / "object_centric"),
        *("DATASETS.OBJECT_CENTRIC_EXCLUDE", "cococrop_*"),
    )


def val_of(data: Path) -> tuple[object, ...]:
    return "DATASETS.TEST", data / "annotations/val.json", "DATASETS.IMAGE_ROOT", data / "images"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("realtail", type=Path, help="RealTail's folder")
    parser.add_argument("--holdout", type=Path, help="the holdout's folder, to score that too")
    parser.add_argument("--tier", choices=SEEDS, default="cpu")
    parser.add_argument("--recipes", nargs="*", default=["own_data", "rfs", "papers", "best"])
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
    results = Results(args.csv, KEY)
    for seed in args.seeds or SEEDS[args.tier]:
        for recipe in args.recipes:
            run = Run(args.tier, recipe, seed, args.output / args.tier / f"{recipe}_{seed}")
            jobs = {"val": (run.train, args.realtail), "holdout": (run.score, args.holdout)}
            for split, (job, data) in jobs.items():
                if not data:
                    continue
                if is_new := not run.results(split).exists():
                    job(data)
                if is_new or (args.tier, recipe, str(seed), split) not in results.read():
                    results.write(run.row(split))
    print(results.summary(("tier", "split", "recipe"), list(SCORES)))


if __name__ == "__main__":
    main()
