"""The run folder."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from longtail.config import as_dict
from longtail.errors import UserError
from longtail.files import atomic_write

CONFIG, RESULTS = "config.yaml", "results.json"


def holds_a_run(folder: Path) -> bool:
    """Whether training there could overwrite something. A run that never began leaves nothing."""
    return any(any(folder.glob(pattern)) for pattern in ("model_*.pth", "*/model_*.pth"))


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Creates the folder, and keeps other runs out of it. The claim ends with the process."""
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
        yield


def write_config(folder: Path, cfg: CfgNode) -> None:
    with atomic_write(folder / CONFIG) as file:
        text = yaml.safe_dump(as_dict(cfg), sort_keys=False, default_flow_style=None, width=100)
        file.write(text.encode())


def write_results(folder: Path, results: dict[str, Any]) -> None:
    with atomic_write(folder / RESULTS) as file:
        file.write(json.dumps(results, indent=1).encode() + b"\n")


def read_results(folder: Path) -> dict[str, Any] | None:
    path = folder / RESULTS
    return json.loads(path.read_bytes()) if path.exists() else None
