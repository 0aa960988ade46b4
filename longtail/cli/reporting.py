"""How a command speaks, and how it ends when something is wrong."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from longtail.console import logging_to_terminal, printable
from longtail.errors import UserError


@contextmanager
def reporting() -> Iterator[None]:
    """Logs to standard error. What the user can mend ends in one message, with no traceback."""
    warnings.filterwarnings("ignore", "torch.meshgrid")  # from the stock model of an export
    with logging_to_terminal():
        try:
            yield
        except UserError as error:
            print(printable(f"Error: {error}"), file=sys.stderr)
            sys.exit(1)
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            print(printable(f"Error: {where}{error.strerror or error}."), file=sys.stderr)
            sys.exit(1)
        except KeyboardInterrupt:
            sys.exit(130)
