"""What this machine has: its device, and the kernels that are installed. Importing this does not import torch."""

import contextlib
import ctypes
import functools
import importlib.util
import logging
import os
from pathlib import Path
from typing import Any

from vllm_mixedq.schemes.kernel_support import KERNELS, OWN_KERNELS, REFERENCE, KernelSpec, Machine
from vllm_mixedq.schemes.targets import CPU, OTHER, Target, gpu

_logger = logging.getLogger("vllm_mixedq")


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
    """Return the reason for each of our kernels that suits the device but is not installed."""
    reasons = {spec.name: _why_missing(spec, device) for spec in OWN_KERNELS if spec.runs_on(device)}
    return {name: reason for name, reason in reasons.items() if reason}


def _why_missing(spec: KernelSpec, device: Target) -> str | None:
    if spec.package and importlib.util.find_spec(spec.package) is None:
        return f"the {spec.package} package is not installed"
    if spec.library is None:
        return None
    if isinstance(library := open_library(spec.library), str):
        return library
    # A library of GPU code says which SMs it was compiled for.
    if device.sm and not getattr(library, f"mixedq_{spec.library}_runs_on")(device.sm):
        return f"it was built for other GPUs; reinstall vllm_mixedq with TORCH_CUDA_ARCH_LIST={device.sm / 10}"
    return None


def disabled_kernels() -> dict[str, str]:
    """Return the reason for each kernel that VLLM_DISABLED_KERNELS lists by our name for it."""
    listed = [name.strip() for name in os.environ.get("VLLM_DISABLED_KERNELS", "").split(",")]
    return {name: "VLLM_DISABLED_KERNELS lists it" for name in listed if name in KERNELS and name != REFERENCE}


def machine_for(device: Target, asked: Target | None, *, in_engine: bool = False) -> Machine:
    """Return the `Machine` for a device. Only a CPU can follow the arithmetic of another target, `asked`."""
    target = asked if asked is not None and device == CPU else device
    return Machine(target, device, missing_kernels(device) | disabled_kernels(), has_stock_kernels=in_engine)


def detect_target(device_type: str | None = None, index: int = 0) -> Target:
    """Return the target of a device, without creating a CUDA context.

    `device_type` and `index` are as in `torch.device`, so the index counts within CUDA_VISIBLE_DEVICES.
    With no type, the device is that NVIDIA GPU if there is one, or else the CPU, and torch is not imported.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if device_type is None:
        try:
            return _gpu_from_nvml(visible, index) or CPU
        except _NvmlUnavailableError as failure:
            _warn_once(f"mixedq takes this machine to have no GPU, because {failure}, or name one with --target.")
            return CPU
    if device_type != "cuda":
        return CPU if device_type == "cpu" else OTHER
    import torch

    if torch.version.hip is not None:
        return OTHER
    # Asking torch initializes CUDA, after which a process cannot fork. Jetson has no NVML, and must ask it anyway.
    if not torch.cuda.is_initialized():
        with contextlib.suppress(_NvmlUnavailableError):
            # Ray hides every GPU from an engine's driver process. vLLM then reads an empty variable as unset.
            if target := _gpu_from_nvml(visible or None, index):
                return target
    major, minor = torch.cuda.get_device_capability(index)
    return gpu(10 * major + minor)


class _NvmlUnavailableError(Exception):
    """NVML cannot say whether there is a GPU. The message gives the cause, and then the fix."""


def _gpu_from_nvml(visible: str | None, index: int) -> Target | None:
    """Return the `index`-th GPU that `visible`, a value of CUDA_VISIBLE_DEVICES, lists, or None if there is none."""
    entries = None if visible is None else [entry.strip() for entry in visible.split(",")]
    if entries is not None and (index >= len(entries) or not entries[index]):
        return None
    try:
        import pynvml
    except ImportError:
        raise _NvmlUnavailableError("nvidia-ml-py is not installed. Run `pip install nvidia-ml-py`") from None
    try:
        pynvml.nvmlInit()
        try:
            return _find_gpu(pynvml, str(index) if entries is None else entries[index])
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError_LibraryNotFound:
        return None  # no NVIDIA driver is installed
    except pynvml.NVMLError as failure:
        raise _NvmlUnavailableError(f"NVML failed ({failure}). Check the driver with `nvidia-smi`") from None


def _find_gpu(nvml: Any, entry: str) -> Target | None:
    """Return the GPU that one entry of CUDA_VISIBLE_DEVICES names: an index, a UUID's start, or a MIG instance."""

    def target_of(handle: Any) -> Target:
        major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
        return gpu(10 * major + minor)

    if entry.startswith("MIG-"):
        return target_of(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvml.nvmlDeviceGetHandleByUUID(entry)))
    handles = {}
    for number in range(nvml.nvmlDeviceGetCount()):
        # Another job's GPU may be closed to us, and one that has failed must not hide the rest.
        with contextlib.suppress(nvml.NVMLError_NoPermission, nvml.NVMLError_GpuIsLost):
            handles[str(number)] = nvml.nvmlDeviceGetHandleByIndex(number)
    if entry.startswith("GPU-"):
        return next((target_of(one) for one in handles.values() if nvml.nvmlDeviceGetUUID(one).startswith(entry)), None)
    if entry not in handles:
        return None
    target = target_of(handles[entry])
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and set(map(target_of, handles.values())) != {target}:
        _warn_once(
            f"this machine has GPUs of several generations, and mixedq takes GPU {entry} to be an {target.label}, as "
            "nvidia-smi numbers them. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, so that CUDA numbers them the same way."
        )
    return target


@functools.cache
def _warn_once(message: str) -> None:
    _logger.warning("%s", message)
