"""All that needs a GPU, in one command: its tests, its speed, and the fast path's accuracy."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from realtail import train_of, val_of

from longtail.console import table

ROOT = Path(__file__).parents[1]
SHORT = ("SOLVER.MAX_ITER", 1500, "DATALOADER.NUM_WORKERS", 2)
FINE_TUNING = ("STAGES.mosaic.SOLVER.MAX_ITER", 250, "STAGES.scenes.SOLVER.MAX_ITER", 250)


def start(*arguments: object) -> "subprocess.Popen[bytes]":
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT)


def accuracy(data: Path, folder: Path) -> bool:
    """The tests, and beside them two seeds of a short RealTail run on each path."""
    dataset = (*train_of(data), *val_of(data))
    runs = {(fast, seed): folder / f"{fast}_{seed}" for fast in (True, False) for seed in (1, 2)}
    jobs = [start("-m", "pytest", "-q", "tests/test_kernels.py", "tests/test_step.py")]
    for (fast, seed), output in runs.items():
        own = ("FAST_PATH", fast, "SEED", seed, "OUTPUT_DIR", output)
        jobs.append(
            start("train_net.py", "realtail/cpu/papers", *dataset, *SHORT, *FINE_TUNING, *own)
        )
    failed = [job.wait() for job in jobs]
    rows = []
    for (fast, seed), output in runs.items():
        if (output / "results.json").exists():
            (scores,) = json.loads((output / "results.json").read_text()).values()
            rows.append(
                ["fast" if fast else "plain", seed, scores["bbox"]["AP"], scores["segm"]["AP"]]
            )
    print(table(["path", "seed", "box AP", "mask AP"], rows))
    return not any(failed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("realtail", type=Path, help="RealTail's folder")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU.")
    with tempfile.TemporaryDirectory() as folder:
        passed = accuracy(args.realtail.resolve(), Path(folder))
    timing = start("benchmarks/run.py", "--rows", "train", "train_batch_2", "evaluate")
    sys.exit(timing.wait() or not passed)


if __name__ == "__main__":
    main()
