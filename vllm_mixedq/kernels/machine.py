"""What this machine has: its device, and the kernels that are installed. No torch here."""

import contextlib
import ctypes
import functools
import importlib.util
import os
from pathlib import Path

from vllm_mixedq.schemes.kernels import CUDA, KERNELS, NATIVE_CPU, REFERENCE, TRITON, Machine
from vllm_mixedq.schemes.targets import CPU, Target, gpu


@functools.cache
def open_library(name: str) -> ctypes.CDLL | str:
    """Return the native library that setup.py built, or the reason why there is none."""
    path = Path(__file__).with_name(f"_{name}.so")
    failure = path.with_suffix(".failed")
    if failure.exists():
        return failure.read_text("utf-8")
    if not path.exists():
        return "it was not built; install vllm_mixedq with pip, or run `make install`"
    try:
        return ctypes.CDLL(str(path))
    except OSError as reason:
        return f"it does not load ({reason}); reinstall vllm_mixedq on this machine"


def missing_kernels(device: Target) -> dict[str, str]:
    """Return why each of our kernels that the device could use is not to be had."""
    missing = {}
    name = NATIVE_CPU if device == CPU else CUDA
    if device == CPU or device.sm:
        if isinstance(library := open_library(name), str):
            missing[name] = library
        elif device.sm and not library.mixedq_cuda_runs_on(device.sm):
            missing[name] = (
                f"it was built for other GPUs; reinstall vllm_mixedq with TORCH_CUDA_ARCH_LIST={device.sm / 10}"
            )
    if device.sm and importlib.util.find_spec("triton") is None:
        missing[TRITON] = "Triton is not installed"
    return missing


def disabled_kernels() -> dict[str, str]:
    """vLLM's variable takes its own class names. It takes our kernels' names too."""
    listed = [name.strip() for name in os.environ.get("VLLM_DISABLED_KERNELS", "").split(",")]
    return {name: "VLLM_DISABLED_KERNELS lists it" for name in listed if name in KERNELS and name != REFERENCE}


def machine_for(device: Target, asked: Target | None, *, in_engine: bool = False) -> Machine:
    """A CPU can follow any target's arithmetic; any other device is its own target."""
    target = asked if asked is not None and device == CPU else device
    return Machine(target, device, missing_kernels(device) | disabled_kernels(), has_stock_kernels=in_engine)


def local_device() -> Target:
    """Return the first NVIDIA GPU's generation, or the CPU, without creating a CUDA context."""
    with contextlib.suppress(ImportError):
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            try:
                major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(pynvml.nvmlDeviceGetHandleByIndex(0))
                return gpu(10 * major + minor)
            finally:
                pynvml.nvmlShutdown()
    return CPU
