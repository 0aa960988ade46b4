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
from longtail.outputs import Outputs
from longtail.structures.classes import Classes

CONFIG, DESCRIPTION, LOG, METRICS = "config.yaml", "run.json", "log.txt", "metrics.json"
RESULTS, PROVENANCE, PREDICTIONS = "results.json", "provenance.json", "predictions_*.json"
PSEUDO_LABELS, SPLIT, REPORT = "pseudo_labels.json", "split.json", "report.html"
_LOCK = ".lock"


@dataclass(frozen=True)
class Description:
    """What a report needs to know of the run, without opening a checkpoint."""

    config: dict[str, Any]
    classes: Classes
    working_directory: str
    """Where the config's relative paths start from."""
    trained: bool
    longtail_format: int = 1

    def write(self, outputs: Outputs) -> None:
        outputs.write_bytes(outputs.folder / DESCRIPTION, msgspec.json.encode(self))

    def config_yaml(self) -> bytes:
        text = yaml.safe_dump(self.config, sort_keys=False, default_flow_style=None, width=100)
        return text.encode()

    @staticmethod
    def read(folder: Path) -> "Description":
        if not (folder / DESCRIPTION).is_file():
            raise UserError(f"{folder} is not a run's folder: it has no {DESCRIPTION}.")
        return read_json(folder / DESCRIPTION, Description, "a run's description")

    @staticmethod
    def find(folder: Path) -> "Description | None":
        try:
            return Description.read(folder)
        except UserError:
            return None


def any_checkpoint(folder: Path) -> Path | None:
    """A file that shows that the folder holds a run. A run that never began leaves none."""
    patterns = ("model_*.pth", "*/model_*.pth", "*/finished_*/model_*.pth")
    return next((path for pattern in patterns for path in folder.glob(pattern)), None)


def outputs_in(folder: Path) -> Outputs:
    """The files that training and evaluation have written in `folder`."""
    outputs = Outputs(folder, "train", option="OUTPUT_DIR")
    if not outputs.has_record(folder / DESCRIPTION):
        _adopt_unrecorded_run(outputs)
    return outputs


def _adopt_unrecorded_run(outputs: Outputs) -> None:
    """The first release kept no record of its files, so they are known by name and content."""
    folder = outputs.folder

    def begins(path: Path, pattern: bytes) -> bool:
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(64)))

    def adopt(home: Path, names: str, beginning: bytes, grows: bool = False) -> None:
        files = (path for path in home.glob(names) if path.is_file())
        outputs.adopt((path for path in files if begins(path, beginning)), grows)

    if (folder / _LOCK).exists():
        adopt(folder, LOG, rb"\[\d\d/\d\d [\d:]{8}\]|$", grows=True)
    if not (description := Description.find(folder)):
        return
    outputs.adopt([folder / DESCRIPTION])
    homes = [folder]
    if description.trained:
        homes += [folder / stage for stage in description.config["STAGES"] or ["train"]]
        if (folder / CONFIG).is_file() and (folder / CONFIG).read_bytes() == (
            description.config_yaml()
        ):
            outputs.adopt([folder / CONFIG])
    for home in homes:
        adopt(home, "model_*.pth", rb"(?s)PK.{28}archive/data\.pkl")
        adopt(home, RESULTS, rb'\{\}\n|\{\n "')
        adopt(home, PREDICTIONS, rb'\[\n(\]|\{"image_id")')
        adopt(home, METRICS, rb'\{"iteration": |$', grows=True)


@contextmanager
def writing_to(folder: Path, is_writer: bool = True) -> Iterator[Outputs]:
    """Creates the folder, logs to it, and keeps other runs out until the block ends."""
    if not is_writer:
        yield Outputs(folder, "train", option="OUTPUT_DIR")
        return
    outputs = outputs_in(folder)
    outputs.check([folder / LOG])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / _LOCK).open("a")
    except OSError as error:
        raise UserError(f"Cannot write to OUTPUT_DIR {folder}: {error.strerror}.") from error
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which workers do not inherit
        except (BlockingIOError, PermissionError) as error:
            raise UserError(f"Another run is using OUTPUT_DIR {folder}.") from error
        with logging_to(folder / LOG, outputs):
            yield outputs


def prediction_files(folder: Path, datasets: Sequence[str]) -> list[Path]:
    names = (re.sub(r"\.json(?=:|$)", "", Path(name).name) for name in datasets)
    stems = [re.sub(r"[^\w.-]", "_", name) for name in names]
    if len(set(stems)) < len(stems):
        stems = [f"{number}_{stem}" for number, stem in enumerate(stems, 1)]
    return [folder / f"predictions_{stem}.json" for stem in stems]


def write_json(outputs: Outputs, path: Path, content: Any) -> None:
    outputs.write_bytes(path, json.dumps(msgspec.to_builtins(content), indent=1).encode() + b"\n")


def read_results(folder: Path) -> dict[str, Any] | None:
    path = folder / RESULTS
    return read_json(path, dict[str, Any], "a run's results") if path.exists() else None


def set_aside(outputs: Outputs) -> Path:
    """Moves the evaluation in the folder to a new sub-folder, which it returns."""
    folder = outputs.folder
    earlier = unused_path(folder / "earlier_1")
    files = [folder / name for name in (DESCRIPTION, RESULTS, PROVENANCE)]
    destination = outputs_in(earlier)
    for path in (*folder.glob(PREDICTIONS), *files):
        if outputs.owns(path):
            destination.move_in(path, earlier / path.name)
    return earlier


def unused_path(path: Path) -> Path:
    """`path`, or if that exists, the first like it that ends in another number."""
    stem, number = path.stem.removesuffix("_1"), 1
    while path.exists():
        number += 1
        path = path.with_stem(f"{stem}_{number}")
    return path
