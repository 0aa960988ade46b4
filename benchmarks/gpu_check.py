"""All that needs a GPU, in parts that each take under ten minutes, most important first.

It needs no data, weights or network. Each row is printed and saved as soon as it is measured.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import torch
from measure import hardware
from realtail import train_of, val_of
from run import Bench, Row
from workloads import Workloads

from longtail.data.synthetic import write_dataset
from longtail.files import atomic_write

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("doctor", "train", "evaluate", "accuracy", "loader", "fp16", "train_batch_2", "processes")
SEEDS = (1, 2)
# Runs a script with compiling on, which runs as short as these would otherwise skip.
_COMPILING = """
import runpy, sys
from longtail.acceleration import layers
layers.BREAK_EVEN_PIXELS = 0
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Parts:
    def __init__(self, folder: Path, realtail: Path | None, rehearses: bool) -> None:
        self.folder, self.realtail, self.rehearses = folder, realtail, rehearses
        self.bench = Bench(Workloads(folder, None, None), quick=False, rehearses=rehearses)
        self.train, self.evaluate = self.bench.train, self.bench.evaluate
        self.train_batch_2 = self.bench.train_batch_2

    def doctor(self) -> list[Row]:
        subprocess.run([sys.executable, "-m", "longtail", "doctor"], check=True)
        return []

    def fp16(self) -> Iterator[Row]:
        """What a card from before Ampere runs."""
        return self.bench.train("train_fp16", precision="float16")

    def loader(self) -> Iterator[Row]:
        """lvis_v1/r50_best's, with copy-paste and mosaics. Stock's has neither."""
        sizes = (1, 2) if self.rehearses else (os.cpu_count(), 200)
        ours, peer = (
            self.bench.measure("models.py", f"{side}_loader", *sizes) for side in ("our", "stock")
        )
        yield Row("loader", f"{sizes[0]} workers", "images/s", ours.value, peer.value)

    def processes(self) -> Iterator[Row]:
        """The peer is one process, so the ratio is what communication leaves of a step's speed."""
        count = 2 if self.rehearses else torch.cuda.device_count()
        if count < 2:
            print("processes: skipped, as it needs two GPUs.")
            return
        many, one = (self.bench.training("our", 2 * n, processes=n) for n in (count, 1))
        work = f"{count} processes against 1, 2 images each"
        yield Row("processes", work, "images/s", many.value / count, one.value)

    def accuracy(self) -> Iterator[Row]:
        """Three stages through train_net.py. The peer is the plain path. All runs share the GPU."""
        runs = {
            (fast, seed): self.folder / f"{fast}_{seed}" for fast in (True, False) for seed in SEEDS
        }
        recipe, jobs = self._three_stages(), []
        for (fast, seed), output in runs.items():
            own = ("FAST_PATH", fast, "SEED", seed, "OUTPUT_DIR", output)
            command = [sys.executable, "-c", _COMPILING, ROOT / "train_net.py", *recipe, *own]
            jobs.append(subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL))
        for job, output in zip(jobs, runs.values(), strict=True):
            has_failed, log = job.wait(), (output / "log.txt").read_text()
            if has_failed or "Going on without" in log:
                raise SystemExit(f"A run failed, or left the fast path:\n{log[-3000:]}")
        scores = {run: _box_ap(output) for run, output in runs.items()}
        for seed in SEEDS:
            yield Row(f"accuracy_seed_{seed}", "box", "AP", scores[True, seed], scores[False, seed])
        ours, peer = (mean(scores[fast, seed] for seed in SEEDS) for fast in (True, False))
        yield Row("accuracy", "RealTail" if self.realtail else "generated data", "AP", ours, peer)

    def _three_stages(self) -> list[object]:
        lengths = (2, 2, 2) if self.rehearses else (1500, 250, 250)
        keys = (f"STAGES.{stage}.SOLVER.MAX_ITER" for stage in ("base", "mosaic", "scenes"))
        settings = [part for pair in zip(keys, lengths, strict=True) for part in pair]
        settings += ["DATALOADER.NUM_WORKERS", 0 if self.rehearses else 3]
        if self.realtail:
            data = (*train_of(self.realtail), *val_of(self.realtail))
            return ["realtail/cpu/papers", *data, *settings]
        sizes = (16, 4, 1) if self.rehearses else (600, 200, 30)
        return ["demo", *write_dataset(self.folder / "shapes", *sizes), *settings]


def _box_ap(run: Path) -> float:
    (scores,) = json.loads((run / "results.json").read_text()).values()
    return scores["bbox"]["AP"]


def save(row: Row, path: Path) -> None:
    """Beside the rows that earlier parts saved on the same hardware."""
    saved = json.loads(path.read_text()) if path.exists() else {}
    if saved.get("hardware") != hardware():
        saved = {"hardware": hardware()}
    with atomic_write(path) as file:
        file.write(json.dumps(saved | row.as_json(), indent=1).encode() + b"\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--realtail", type=Path, metavar="DIR", help="train on it, and not on generated data")
    add("--rehearse", action="store_true", help="on a CPU, at a size whose figures mean nothing")
    add("--output", type=Path, metavar="FILE", help="benchmarks/gpu.json, except in a rehearsal")
    args, failed = parser.parse_args(), []
    if args.rehearse:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    elif not torch.cuda.is_available():
        sys.exit("This needs a GPU. --rehearse runs every part on a CPU.")
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        output = args.output or (folder if args.rehearse else ROOT / "benchmarks") / "gpu.json"
        parts = Parts(folder, args.realtail and args.realtail.resolve(), args.rehearse)
        for part in args.parts:
            try:
                for row in getattr(parts, part)():
                    print(row, flush=True)
                    save(row, output)
            except (SystemExit, subprocess.CalledProcessError) as error:
                print(f"{part} FAILED: {error}", flush=True)
                failed.append(part)
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
