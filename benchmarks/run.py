"""Times longtail and its peers side by side, each in a fresh process, after warming up."""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measure import hardware, in_fresh_process
from workloads import Workloads

from longtail.console import table

ROWS = ("train", "train_batch_2", "evaluate", "score", "load", "mosaic")


class Row(NamedTuple):
    name: str
    work: str
    unit: str
    ours: float
    peer: float

    @property
    def ratio(self) -> float:
        """Above 1 where we are faster, or smaller."""
        return self.ours / self.peer if self.unit.endswith("/s") else self.peer / self.ours


class Bench:
    def __init__(self, inputs: Workloads, quick: bool) -> None:
        self.inputs, self.quick, self.on_gpu = inputs, quick, torch.cuda.is_available()
        self.cache = inputs.folder / "cache"

    def _measure(self, script: str, function: str, *arguments: Any) -> tuple[float, float]:
        return in_fresh_process(script, function, arguments, self.cache)

    @staticmethod
    def _rows(
        name: str, work: str, unit: str, ours: tuple[float, float], peer: tuple[float, float]
    ) -> Iterator[Row]:
        yield Row(name, work, unit, ours[0], peer[0])
        yield Row(f"{name}_memory", work, "GiB", ours[1], peer[1])

    def train(self, name: str = "train", batch: int = 0) -> Iterator[Row]:
        batch = batch or (2 if self.quick else 16)
        # Our warm-up on a GPU has to compile, and to meet each usual shape a few times.
        steps = (
            [(250, 100), (10, 30)]
            if self.on_gpu
            else [(1, 3 if self.quick else max(12 // batch, 2))] * 2
        )
        inputs = (self.inputs.annotations(2000), self.inputs.weights(), batch)
        ours, peer = (
            self._measure("models.py", f"{side}_training", *inputs, *own)
            for side, own in zip(("our", "stock"), steps, strict=True)
        )
        yield from self._rows(name, f"batch {batch}", "images/s", ours, peer)

    def train_batch_2(self) -> Iterator[Row]:
        if not self.quick:  # whose only batch is 2
            yield from self.train("train_batch_2", 2)

    def evaluate(self) -> Iterator[Row]:
        # Whole copies of the sample, so that both sides see the same mix of images.
        whole = len(self.inputs.pictures)
        counts = (
            [(2 * whole, 25 * whole), (8, whole)]
            if self.on_gpu
            else [(1, 4 if self.quick else 16)] * 2
        )
        inputs = (self.inputs.annotations(2000), self.inputs.weights())
        ours, peer = (
            self._measure("models.py", f"{side}_inference", *inputs, *own)
            for side, own in zip(("our", "stock"), counts, strict=True)
        )
        yield Row("evaluate", "300 masks an image", "images/s", ours[0], peer[0])

    def score(self) -> Iterator[Row]:
        count = 1000 if self.quick else 2000
        inputs = (self.inputs.annotations(count), self.inputs.results(count))
        shutil.rmtree(self.cache / "longtail" / "annotations", ignore_errors=True)
        ours, peer = (
            self._measure("host.py", f"{side}_scoring", *inputs) for side in ("our", "lvis")
        )
        yield from self._rows("score", f"{count:,} images", "s", ours, peer)

    def load(self) -> Iterator[Row]:
        count = 20_000 if self.quick else 118_500
        file = self.inputs.annotations(count)
        peer = self._measure("host.py", "stock_loading", file)
        shutil.rmtree(self.cache / "longtail" / "annotations", ignore_errors=True)
        for name in ("load_first", "load_cached"):
            yield from self._rows(
                name, f"{count:,} images", "s", self._measure("host.py", "our_loading", file), peer
            )

    def mosaic(self) -> Iterator[Row]:
        inputs = (self.inputs.folder / "images", 100 if self.quick else 400)
        ours, peer = (
            self._measure("host.py", f"{side}_mosaics", *inputs) for side in ("our", "stock")
        )
        yield Row("mosaic", "2×2, one worker", "mosaics/s", ours[0], peer[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="smaller inputs, in under 4 minutes on two cores")
    add("--json", action="store_true", help='print only {row: {"ours", "peer", "ratio"}}')
    add("--rows", nargs="+", choices=ROWS, default=ROWS)
    add("--sample", type=Path, metavar="FILE", help="a small LVIS-format file to make inputs from")
    add("--images", type=Path, metavar="DIR", help="where its pictures are")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        inputs = Workloads(Path(folder), args.sample, args.images)
        for name in args.rows:
            if not args.json:
                print(f"Measuring {name} ...", file=sys.stderr)
            rows += getattr(Bench(inputs, args.quick), name)()
    if args.json:
        print(
            json.dumps({r.name: {"ours": r.ours, "peer": r.peer, "ratio": r.ratio} for r in rows})
        )
    else:
        print(f"{hardware()}; {'generated' if inputs.is_generated else inputs.sample.name} sample")
        print(
            table(
                ["row", "work", "unit", "ours", "peer", "ratio"],
                [[*row, row.ratio] for row in rows],
                3,
            )
        )


if __name__ == "__main__":
    main()
