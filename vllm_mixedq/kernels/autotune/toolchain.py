"""The versions of the NVIDIA driver and compiler, on which a kernel's faults and speed depend."""

import contextlib
import functools
import os
import shutil
import subprocess
from pathlib import Path


@functools.cache
def toolchain_versions() -> dict[str, str]:
    """Return the versions of the driver and of nvcc, or a few words on why one is unknown."""
    # The libraries that compile at run time look in this order.
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    return {"driver": _driver_version(), "nvcc": _last_line(nvcc, "--version")}


def _driver_version() -> str:
    # nvidia-smi can take a second, and is needed only where there is no kernel module, as in WSL.
    with contextlib.suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text().strip()
    return _last_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")


def _last_line(*command: str) -> str:
    if shutil.which(command[0]) is None:
        return "not found"
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout.strip().splitlines()
    except (OSError, subprocess.TimeoutExpired) as failure:
        return type(failure).__name__
    return lines[-1] if lines else "no answer"
