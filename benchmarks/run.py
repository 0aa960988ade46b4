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
from measure import Measurement, hardware, in_fresh_process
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
        """Above 1 where we are faster, smaller or more accurate."""
        more, less = (self.peer, self.ours) if self.unit in ("s", "GiB") else (self.ours, self.peer)
        return more / less if less else 0.0

    def as_json(self) -> dict[str, dict[str, float]]:
        return {self.name: {"ours": self.ours, "peer": self.peer, "ratio": self.ratio}}

    def __str__(self) -> str:
        figures = f"ours {self.ours:.2f}, peer {self.peer:.2f} {self.unit}, ratio {self.ratio:.2f}"
        return f"{self.name} ({self.work}): {figures}"


class Bench:
    def __init__(self, inputs: Workloads, quick: bool, rehearses: bool = False) -> None:
        """A rehearsal takes a GPU's course on a CPU, with a small model and stand-ins."""
        self.inputs, self.quick, self.rehearses = inputs, quick, rehearses
        self.on_gpu = torch.cuda.is_available()
        self.cache = inputs.folder / "cache"

    def measure(self, script: str, function: str, *arguments: Any) -> Measurement:
        return in_fresh_process(script, function, arguments, self.cache)

    def _rows(
        self, name: str, work: str, unit: str, ours: Measurement, peer: Measurement
    ) -> Iterator[Row]:
        yield Row(name, work, unit, ours.value, peer.value)
        yield Row(f"{name}_memory", work, "GiB", ours.peak_gib, peer.peak_gib)
        if ours.warm_up_seconds and (self.on_gpu or self.rehearses):
            yield Row(f"{name}_warm_up", work, "s", ours.warm_up_seconds, peer.warm_up_seconds)
            peaks = ours.warm_up_peak_gib, peer.warm_up_peak_gib
            yield Row(f"{name}_warm_up_memory", work, "GiB", *peaks)

    def _model(self, **settings: Any) -> dict[str, Any]:
        files = {"annotations": self.inputs.annotations(2000), "weights": self.inputs.weights()}
        return files | {"rehearses": self.rehearses} | settings

    def training(self, side: str, batch: int, **settings: Any) -> Measurement:
        """On a GPU, a few batches come round again, so that timing meets no new shape."""
        distinct, warm, timed = 8, 32, 96 if side == "our" else 32
        if self.rehearses:
            distinct, warm, timed = 1, 1, 1
        elif not self.on_gpu:
            warm, timed = 1, 3 if self.quick else max(12 // batch, 2)
            distinct = warm + timed
        model = self._model(batch=batch, **settings)
        return self.measure("models.py", f"{side}_training", model, distinct, warm, timed)

    def train(self, name: str = "train", batch: int = 16, precision: str = "") -> Iterator[Row]:
        batch = 2 if self.quick or self.rehearses else batch
        compiles = not self.rehearses or name == "train"  # one rehearsal of it is enough
        ours = self.training("our", batch, precision=precision, compiles=compiles)
        yield from self._rows(
            name, f"batch {batch}", "images/s", ours, self.training("stock", batch)
        )

    def train_batch_2(self) -> Iterator[Row]:
        if not self.quick:  # whose only batch is 2
            yield from self.train("train_batch_2", 2)

    def evaluate(self) -> Iterator[Row]:
        # Whole copies of the sample, so that both sides see the same mix of images.
        whole = len(self.inputs.images)
        counts = {"our": (8 * whole, 24 * whole), "stock": (whole, whole)}
        if not self.on_gpu:
            counts = dict.fromkeys(counts, (1, 4 if self.quick or self.rehearses else 16))
        ours, peer = (
            self.measure("models.py", f"{side}_inference", self._model(), *own)
            for side, own in counts.items()
        )
        yield from self._rows("evaluate", "300 masks an image", "images/s", ours, peer)

    def score(self) -> Iterator[Row]:
        count = 1000 if self.quick else 2000
        inputs = (self.inputs.annotations(count), self.inputs.results(count))
        shutil.rmtree(self.cache / "longtail" / "annotations", ignore_errors=True)
        ours, peer = (
            self.measure("host.py", f"{side}_scoring", *inputs) for side in ("our", "lvis")
        )
        yield from self._rows("score", f"{count:,} images", "s", ours, peer)

    def load(self) -> Iterator[Row]:
        count = 20_000 if self.quick else 118_500
        file = self.inputs.annotations(count)
        peer = self.measure("host.py", "stock_loading", file)
        shutil.rmtree(self.cache / "longtail" / "annotations", ignore_errors=True)
        for name in ("load_first", "load_cached"):
            yield from self._rows(
                name, f"{count:,} images", "s", self.measure("host.py", "our_loading", file), peer
            )

    def mosaic(self) -> Iterator[Row]:
        inputs = (self.inputs.folder / "images", 100 if self.quick else 400)
        ours, peer = (
            self.measure("host.py", f"{side}_mosaics", *inputs) for side in ("our", "stock")
        )
        yield Row("mosaic", "2×2, one worker", "mosaics/s", ours.value, peer.value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="smaller inputs, in under 4 minutes on two cores")
    add("--json", action="store_true", help='print only {row: {"ours", "peer", "ratio"}}')
    add("--rows", nargs="+", choices=ROWS, default=ROWS)
    add("--sample", type=Path, metavar="FILE", help="a small LVIS-format file to make inputs from")
    add("--images", type=Path, metavar="DIR", help="where its images are")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        inputs = Workloads(Path(folder), args.sample, args.images)
        for name in args.rows:
            if not args.json:
                print(f"Measuring {name} ...", file=sys.stderr)
            rows += getattr(Bench(inputs, args.quick), name)()
    if args.json:
        print(json.dumps({name: row for each in rows for name, row in each.as_json().items()}))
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
