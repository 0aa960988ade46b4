"""What the user reads while a command runs: the log, tables, and progress."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from longtail.errors import UserError
from longtail.outputs import Outputs

logger = logging.getLogger("longtail")
SECONDS_BETWEEN_LINES = 10


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name cannot steer the terminal."""
    controls = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = record.getMessage()
        text = f"Warning: {text}" if record.levelno == logging.WARNING else text
        gap = "\n" if "\n" in text else " "
        return printable(f"[{self.formatTime(record, '%m/%d %H:%M:%S')}]{gap}{text}")


class _LogFile(logging.Handler):
    def __init__(self, path: Path, outputs: Outputs) -> None:
        super().__init__()
        self.path, self.outputs = path, outputs

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.outputs.append(self.path, f"{self.format(record)}\n".encode())
        except (OSError, UserError):  # a log that cannot be written must not stop a run
            self.handleError(record)


@contextmanager
def logging_to(file: Path | None = None, outputs: Outputs | None = None) -> Iterator[None]:
    """Sends the log to `file`, which is one of `outputs`, or else to standard error."""
    handler = _LogFile(file, outputs) if file and outputs else logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = not logger.handlers
        handler.close()


def logging_to_terminal() -> AbstractContextManager[None]:
    """To standard error, unless the log already goes somewhere."""
    return nullcontext() if logger.handlers else logging_to()


def table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    """Plain text. The first `labels` columns are names, and the rest numbers or None."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="")
    for number, title in enumerate(header):
        grid.add_column(Text(title), justify="left" if number < labels else "right")
    for row in rows:
        grid.add_row(*(Text(printable(_cell(value))) for value in row))
    console = Console(width=200, color_system=None, file=sys.stdout)
    with console.capture() as capture:
        console.print(grid)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    return "n/a" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Progress:
    """Logs how far a long job is, every few seconds."""

    def __init__(self, what: str, total: int) -> None:
        self.what, self.total, self.done = what, total, 0
        self._started = self._logged = time.monotonic()

    def advance(self, count: int = 1) -> None:
        self.done += count
        now = time.monotonic()
        if now - self._logged >= SECONDS_BETWEEN_LINES and 0 < self.done < self.total:
            self._logged = now
            left = duration((now - self._started) * (self.total / self.done - 1))
            logger.info(f"{self.what}  {self.done:,}/{self.total:,}  {left} left")
