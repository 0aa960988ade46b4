"""`longtail doctor`: what is installed, whether it works, and what to do where it does not.

Each check runs in a process of its own, since a bad installation may crash or hang one.
"""

import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

FINDINGS = "findings.txt"
_PACKAGES = ("longtail", "torch", "torchvision", "detectron2", "triton", "timm", "numpy")
_TIMEOUT_SECONDS = 480


class Check(NamedTuple):
    function: str  # of longtail.doctor.checks
    title: str
    remedy: str


CHECKS = (
    Check(
        "installation",
        "torch, torchvision and detectron2",
        "Install all three from one source, as `make env` does.",
    ),
    Check(
        "training",
        "Training and inference",
        "Runs leave out a layer of the fast path that fails, and are slower for it. Triton needs "
        "a C compiler on PATH or in CC, and a driver as new as torch's CUDA. If the plain path "
        "fails too, build the environment again.",
    ),
    Check(
        "two_processes",
        "Training in two processes",
        "One GPU will still work. Run again with NCCL_DEBUG=INFO. If it hangs, try "
        "NCCL_P2P_DISABLE=1, or name the network interface in NCCL_SOCKET_IFNAME and "
        "GLOO_SOCKET_IFNAME. A container needs a larger --shm-size.",
    ),
)


def examine() -> bool:
    """Prints what it finds, and returns whether every check passed."""
    for line in _versions():
        print(line, flush=True)
    failures = [check for check in CHECKS if not _passes(check)]
    print(f"\n{len(failures)} of {len(CHECKS)} checks failed." if failures else "\nAll is well.")
    return not failures


def _versions() -> Iterator[str]:
    yield f"Python {platform.python_version()} on {platform.platform()}"
    for package in _PACKAGES:
        found = next(iter(metadata.distributions(name=package)), None)
        yield f"{package} {found.version if found else 'is not installed as a package'}"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    yield f"C compiler: {compiler or 'none'}"


def _passes(check: Check) -> bool:
    print(f"\n{check.title} ...", flush=True)
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        failure = _run(check.function, folder)
    if failure:
        print(f"  FAILED: {failure}\n  What to do: {check.remedy}", flush=True)
    else:
        print(f"  Passed in {time.monotonic() - start:.0f} s.", flush=True)
    return not failure


def _run(function: str, folder: str) -> str | None:
    """Prints the check's findings. Returns the end of its log if it fails."""
    command = [sys.executable, "-m", "longtail.doctor.checks", function, folder]
    # Libraries write to standard output too, so the findings go to a file.
    findings = Path(folder, FINDINGS)
    findings.touch()
    child = subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        _, log = child.communicate(timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"It had not finished after {_TIMEOUT_SECONDS} s."
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
    for line in findings.read_text().splitlines():
        print(f"  {line}")
    if child.returncode < 0:
        return f"It died of {signal.Signals(-child.returncode).name}."
    ending = "\n    ".join(log.splitlines()[-6:]) or f"It exited with {child.returncode}."
    return ending if child.returncode else None
