"""The run folder: who may write to it, and the records in it besides checkpoints."""

import fcntl
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import yaml

from longtail.console import logging_to
from longtail.data.records import read_json
from longtail.errors import UserError
from longtail.files import atomic_write
from longtail.structures.classes import Classes

CONFIG, RESULTS, DESCRIPTION = "config.yaml", "results.json", "run.json"
PSEUDO_LABELS = "pseudo_labels.json"


@dataclass(frozen=True)
class Description:
    """What a report needs to know of the run, without opening a checkpoint."""

    config: dict[str, Any]
    classes: Classes
    working_directory: str
    """Where the config's relative paths start from."""
    trained: bool
    longtail_format: int = 1

    def write(self, folder: Path) -> None:
        with atomic_write(folder / DESCRIPTION) as file:
            file.write(msgspec.json.encode(self))
        if self.trained:
            with atomic_write(folder / CONFIG) as file:
                text = yaml.safe_dump(
                    self.config, sort_keys=False, default_flow_style=None, width=100
                )
                file.write(text.encode())

    @staticmethod
    def read(folder: Path) -> "Description":
        if not (folder / DESCRIPTION).is_file():
            raise UserError(f"{folder} is not a run's folder: it has no {DESCRIPTION}.")
        return read_json(folder / DESCRIPTION, Description, "a run's description")


def holds_a_run(folder: Path) -> bool:
    """Whether training there could overwrite something. A run that never began leaves nothing."""
    return any(any(folder.glob(pattern)) for pattern in ("model_*.pth", "*/model_*.pth"))


@contextmanager
def writing_to(folder: Path, is_writer: bool = True) -> Iterator[None]:
    """Creates the folder, logs to it, and keeps other runs out for as long as the process lives."""
    if not is_writer:
        yield
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise UserError(f"Cannot write to OUTPUT_DIR {folder}: {error.strerror}.") from error
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which workers do not inherit
        except (BlockingIOError, PermissionError) as error:
            raise UserError(f"Another run is using OUTPUT_DIR {folder}.") from error
        with logging_to(folder / "log.txt"):
            yield


def prediction_files(folder: Path, datasets: Sequence[str]) -> list[Path]:
    stems = [re.sub(r"[^\w.-]", "_", Path(name).name.removesuffix(".json")) for name in datasets]
    if len(set(stems)) < len(stems):
        stems = [f"{number}_{stem}" for number, stem in enumerate(stems, 1)]
    return [folder / f"predictions_{stem}.json" for stem in stems]


def write_results(folder: Path, results: dict[str, Any]) -> None:
    with atomic_write(folder / RESULTS) as file:
        file.write(json.dumps(results, indent=1).encode() + b"\n")


def read_results(folder: Path) -> dict[str, Any] | None:
    path = folder / RESULTS
    return read_json(path, dict[str, Any], "a run's results") if path.exists() else None
