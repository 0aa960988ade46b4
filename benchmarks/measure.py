"""What the measuring processes have in common."""

import json
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple


def seconds(work: Callable[[], object]) -> float:
    """Waits for the GPU, if one is in use."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    wait = cuda.synchronize if cuda and cuda.is_initialized() else bool
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


class Measurement(NamedTuple):
    value: float
    peak_gib: float
    warm_up_seconds: float = 0.0
    warm_up_peak_gib: float = 0.0


def peak_gib() -> float:
    """Of the GPU if it was used, and otherwise of this process."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda and cuda.is_initialized():
        return cuda.max_memory_reserved() / 2**30  # "allocated" would leave out a graph's pool
    if sys.platform == "linux":  # where getrusage would include the parent's peak
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30


def report(measured: Measurement | float) -> None:
    if not isinstance(measured, Measurement):
        measured = Measurement(measured, peak_gib())
    print("\n" + json.dumps(measured), flush=True)


def serve(functions: dict[str, Any]) -> None:
    """Calls the function that the command line names, and reports what it returns."""
    if (measured := functions[sys.argv[1]](*json.loads(sys.argv[2]))) is not None:
        report(measured)


def in_fresh_process(
    script: str, function: str, arguments: Sequence[Any], cache: Path
) -> Measurement:
    path, text = Path(__file__).with_name(script), json.dumps(arguments, default=str)
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    done = subprocess.run(
        [sys.executable, path, function, text], capture_output=True, text=True, env=environment
    )
    if done.returncode:
        raise SystemExit(f"{script} {function} failed:\n{done.stderr}")
    return Measurement(*json.loads(done.stdout.splitlines()[-1]))


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return names[0] if names else "a CPU"


def hardware() -> str:
    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{os.cpu_count()} cores of {cpu_name()}, {gpu}, torch {torch.__version__}"
