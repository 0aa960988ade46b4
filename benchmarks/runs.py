"""Timed commands whose scores go into a CSV file, for the accuracy benchmarks."""

import csv
import resource
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from measure import cpu_name

from longtail.console import table
from longtail.torch_private import has_bf16_instructions

ROOT = Path(__file__).resolve().parents[1]
Row = dict[str, str]


def python(script: str, *arguments: object) -> None:
    if status := subprocess.call(list(map(str, [sys.executable, ROOT / script, *arguments]))):
        sys.exit(status)


def timed(folder: Path, script: str, *arguments: object) -> None:
    """Adds the attempt's time to the folder's seconds.txt: with no GPU, that of the processor."""

    def clock() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.monotonic() if torch.cuda.is_available() else usage.ru_utime + usage.ru_stime

    folder.mkdir(parents=True, exist_ok=True)
    start = clock()
    try:
        python(script, *arguments)
    finally:
        with (folder / "seconds.txt").open("a") as file:
            print(clock() - start, file=file)


def minutes_of(folder: Path) -> float:
    return sum(map(float, (folder / "seconds.txt").read_text().split())) / 60


def steps_of(folder: Path) -> int:
    return sum(torch.load(path, mmap=True)["step"] for path in folder.glob("*/model_final.pth"))


def circumstances(folder: Path) -> dict[str, object]:
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True)
    hardware = f"{cpu_name()} x{torch.get_num_threads()}" + " no bf16" * (
        not has_bf16_instructions()
    )
    if torch.cuda.is_available():
        hardware = torch.cuda.get_device_name()
    return {"minutes": f"{minutes_of(folder):.1f}", "hardware": hardware, "commit": commit.strip()}


class Results(NamedTuple):
    path: Path
    key: Sequence[str]
    """The columns that tell one row from another."""

    def read(self) -> dict[tuple[str, ...], Row]:
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return {tuple(row[column] for column in self.key): row for row in csv.DictReader(lines)}

    def write(self, values: dict[str, object]) -> None:
        """In place of any earlier row with its key."""
        row = {
            k: f"{v:.2f}" if isinstance(v, float) else "" if v is None else str(v)
            for k, v in values.items()
        }
        rows = self.read() | {tuple(row[column] for column in self.key): row}
        with self.path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(row), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows[key] for key in sorted(rows))

    def summary(self, names: Sequence[str], scores: Sequence[str]) -> str:
        """Each score's mean over the rows that agree in `names`, with half its range."""
        groups = defaultdict(list)
        for row in self.read().values():
            groups[tuple(row[name] for name in names)].append(row)
        lines = [
            [*group, len(rows), *(_spread([row[score] for row in rows]) for score in scores)]
            for group, rows in sorted(groups.items())
        ]
        return table([*names, "seeds", *scores], lines, labels=len(names))


def _spread(cells: Sequence[str]) -> str | None:
    if not (values := [float(cell) for cell in cells if cell]):
        return None
    half = f" ± {(max(values) - min(values)) / 2:.2f}" if len(values) > 1 else ""
    return f"{mean(values):.2f}{half}"
