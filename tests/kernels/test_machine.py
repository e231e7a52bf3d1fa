"""The device detector, on a stand-in for NVML's answers, and which kernels count as installed."""

import sys
from dataclasses import replace

import pynvml
import pytest
import torch

from vllm_mixedq.kernels import machine
from vllm_mixedq.kernels.machine import detect_target, machine_for, missing_kernels
from vllm_mixedq.schemes.kernel_support import KERNEL_SPECS, own_kernels
from vllm_mixedq.schemes.targets import CPU, OTHER, gpu

CARDS = [{"uuid": "GPU-aa11-0", "capability": (8, 6)}, {"uuid": "GPU-bb22-0", "capability": (9, 0)}]


def raising(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def warnings(monkeypatch):
    """Give NVML an SM86 and an SM90, and return the list of warnings."""
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(CARDS),
        "nvmlDeviceGetHandleByIndex": CARDS.__getitem__,
        "nvmlDeviceGetUUID": lambda card: card["uuid"],
        "nvmlDeviceGetCudaComputeCapability": lambda card: card["capability"],
        "nvmlDeviceGetHandleByUUID": {"MIG-cc33": {"parent": CARDS[1]}}.__getitem__,
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda instance: instance["parent"],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: pytest.fail("CUDA was initialized"))
    given = []
    monkeypatch.setattr(machine, "_warn_once", given.append)
    return given


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, gpu(86)),
        ("1", gpu(90)),
        ("1, 0", gpu(90)),
        ("GPU-bb", gpu(90)),
        ("MIG-cc33", gpu(90)),
        ("", CPU),
        ("-1", CPU),
        ("2,0", CPU),
        ("GPU-ff", CPU),
    ],
)
def test_it_takes_the_first_visible_gpu(warnings, monkeypatch, visible, expected):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (detect_target(), warnings) == (expected, [])


def test_a_torch_device_counts_within_the_visible_ones(warnings, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    devices = [("cuda", 0), ("cuda", 1), ("cpu", 0), ("mps", 0)]
    assert [detect_target(kind, index) for kind, index in devices] == [gpu(90), gpu(86), CPU, OTHER]
    # As under Ray, where the engine's driver sees no GPU.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert detect_target("cuda") == gpu(86)


@pytest.mark.parametrize("is_initialized", [True, False])
def test_torch_answers_once_cuda_runs_or_where_there_is_no_nvml(warnings, monkeypatch, is_initialized):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: is_initialized)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 7))
    if not is_initialized:
        monkeypatch.setattr(pynvml, "nvmlInit", raising(pynvml.NVML_ERROR_NOT_SUPPORTED))
    assert (detect_target("cuda"), warnings) == (gpu(87), [])


def test_only_a_machine_with_no_driver_is_taken_for_a_cpu_in_silence(warnings, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", raising(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert (detect_target(), warnings) == (CPU, [])
    monkeypatch.setattr(pynvml, "nvmlInit", raising(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    assert detect_target() == CPU and "nvidia-smi" in warnings.pop()
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert detect_target() == CPU and "pip install nvidia-ml-py" in warnings.pop()


def test_unlike_gpus_in_cudas_own_order_get_a_warning(warnings, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    assert detect_target() == gpu(86) and "CUDA_DEVICE_ORDER=PCI_BUS_ID" in warnings.pop()


def test_a_lost_gpu_does_not_hide_the_others(warnings, monkeypatch):
    lost = raising(pynvml.NVML_ERROR_GPU_IS_LOST)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: CARDS[index] if index else lost())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert detect_target() == gpu(90)


def test_the_order_of_our_kernels():
    orders = [own_kernels(device) for device in (CPU, gpu(75), gpu(80), OTHER)]
    assert orders == [("cpu",), ("cuda", "triton"), ("triton", "cuda"), ("cuda", "triton")]


def test_a_kernel_is_missing_only_on_its_own_devices(monkeypatch):
    specs = [replace(KERNEL_SPECS["triton"], package="not_installed"), replace(KERNEL_SPECS["cuda"], library="unbuilt")]
    monkeypatch.setattr(machine, "OWN_KERNELS", specs)
    assert missing_kernels(CPU) == {"triton": "the not_installed package is not installed"}
    assert "not built" in missing_kernels(gpu(90))["cuda"] and not missing_kernels(OTHER)
    assert machine_for(CPU, None).missing_candidates() == {}
    assert machine_for(gpu(90), None).missing_candidates().keys() == {"triton", "cuda"}
