"""Where a CPU's time goes in run.py's `train` and `evaluate` rows, by kind of operator."""

import argparse
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import models
import torch
from measure import hardware
from workloads import Workloads

from longtail.console import table

KINDS = {
    "convolutions": r"conv",
    "matrix products": r"::(add|b|badd?b)?mm_?$",
    "copies and fills": r"::(copy_|cat|fill_|zero_|empty.*)$",
    "RoI pooling": r"embedding_bag",
    "all others": r"",
}


def shares(work: Callable[[], object]) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    totals: dict[str, float] = defaultdict(float)
    for event in profile.key_averages():
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, event.key))
        totals[kind] += event.self_cpu_time_total
    return {kind: 100 * totals[kind] / sum(totals.values()) for kind in KINDS}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    time_it = models.seconds

    def profiled(work: Callable[[], object]) -> float:
        """Takes the clock's place. Each row calls it to warm up, and then to measure."""
        return time_it(lambda: rows.append(shares(work)))

    models.seconds = profiled
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        inputs = Workloads(Path(folder), None, None)
        files = {"annotations": str(inputs.annotations(2000)), "weights": str(inputs.weights())}
        models.our_training(files | {"rehearses": False}, 3, 1, 2)
        models.our_inference(files | {"rehearses": False}, 1, 3)
    print(hardware())
    _, train, _, evaluate = rows
    print(table(["% of time", "train", "evaluate"], [[k, train[k], evaluate[k]] for k in KINDS]))


if __name__ == "__main__":
    main()
