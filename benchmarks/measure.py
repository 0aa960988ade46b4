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
from typing import Any


def seconds(work: Callable[[], object]) -> float:
    """Waits for the GPU, if one is in use."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    wait = cuda.synchronize if cuda and cuda.is_initialized() else bool
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def peak_gib() -> float:
    """Of the GPU if it was used, and otherwise of this process."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda and cuda.is_initialized():
        return cuda.max_memory_allocated() / 2**30
    if sys.platform == "linux":  # where getrusage would include the parent's peak
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30


def serve(functions: dict[str, Any]) -> None:
    """Calls the function that the command line names, and prints its figure and the peak memory."""
    value = functions[sys.argv[1]](*json.loads(sys.argv[2]))
    print("\n" + json.dumps([value, peak_gib()]))


def in_fresh_process(
    script: str, function: str, arguments: Sequence[Any], cache: Path
) -> tuple[float, float]:
    command = [
        sys.executable,
        str(Path(__file__).with_name(script)),
        function,
        json.dumps(arguments, default=str),
    ]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"XDG_CACHE_HOME": str(cache)}
    )
    if done.returncode:
        raise SystemExit(f"{script} {function} failed:\n{done.stderr}")
    value, memory = json.loads(done.stdout.splitlines()[-1])
    return value, memory


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return names[0] if names else "a CPU"


def hardware() -> str:
    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{os.cpu_count()} cores of {cpu_name()}, {gpu}, torch {torch.__version__}"
