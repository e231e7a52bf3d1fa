"""Builds csrc/cuda for the CPU, and gives `CudaKernel` the library in place of a GPU."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from vllm_mixedq.kernels.cuda.kernel import CudaKernel

ROOT = Path(__file__).parents[3]
EMULATOR = Path(__file__).with_name("emulator")
COMPILER = os.environ.get("CXX") or "c++"
SANITIZERS = [
    "-fsanitize=address,alignment,signed-integer-overflow",
    "-fno-sanitize-recover=all",
    "--param=asan-stack=0",
]
STREAM = 0x5EED
# From the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99, 121: 99}


def build_emulated(folder, sm, flags=("-O1",), edit=None):
    """`edit` plants a bug: (file, old text, new text)."""
    if not shutil.which(COMPILER):
        pytest.skip(f"the emulator needs a C++ compiler, and {COMPILER} is not installed")
    source = shutil.copytree(ROOT / "csrc/cuda", folder / "source")
    shutil.copy(EMULATOR / "ptx.cuh", source)
    if edit:
        name, old, new = edit
        text = (source / name).read_text()
        assert text.count(old) == 1, f"{name} has changed; update the planted bug"
        (source / name).write_text(text.replace(old, new))
    common = [COMPILER, "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=off"]
    machine, library = folder.parent / "emulator_machine.o", folder / "emulated.so"
    # The sanitizer cannot follow a switch of stacks, so it stays out of the scheduler.
    if not machine.exists():
        subprocess.run([*common, "-O2", "-c", EMULATOR / "machine.cpp", "-o", machine], check=True)
    macros = [f"-DEMULATED_SM={sm}", f'-DMIXEDQ_MACHINE_CODE_SMS="{sm}"', f'-DMIXEDQ_PTX_SMS="{sm}"']
    inputs = [f"-I{EMULATOR}", machine, "-xc++", source / "library.cu"]
    subprocess.run([*common, *flags, *macros, "-shared", *inputs, "-o", library], check=True)
    return library


@dataclass
class Card:
    """A real or an emulated GPU."""

    sm: int
    kernel: CudaKernel
    device: str
    library: ctypes.CDLL

    @contextlib.contextmanager
    def unfinished(self, tensor):
        """Make the emulator fail an early launch that reads the tensor before it has waited."""
        mark = self.library.emulator_mark_unfinished if self.device == "cpu" else lambda *_: None
        mark(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes))
        try:
            yield
        finally:
            mark(None, ctypes.c_size_t(0))


class EmulatedCuda:
    """Stands in for `TorchCuda`."""

    def __init__(self, library, sm, sm_count):
        self.library, self.sm, self.sm_count = library, sm, sm_count

    def get_device_properties(self, device):
        return SimpleNamespace(major=self.sm // 10, minor=self.sm % 10, multi_processor_count=self.sm_count)

    def current_device(self):
        """None is ever current, so that each launch goes through `device`."""

    def current_raw_stream(self, device):
        return STREAM

    def device(self, device):
        self.library.emulator_set_shared_limit(1024 * SHARED_KIB[self.sm])
        return contextlib.nullcontext()


def emulated_card(path, sm, sm_count=8):
    library = ctypes.CDLL(str(path))
    return Card(sm, CudaKernel(library, EmulatedCuda(library, sm, sm_count), "cpu"), "cpu", library)


def real_sm():
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def cards(*sms):
    """Run a test on these emulated SMs, and on this machine's GPU if it is as new as the first of them."""
    real = ["real"] if torch.cuda.is_available() and torch.version.cuda and real_sm() >= sms[0] else []
    return pytest.mark.parametrize("card", [*sms, *real], indirect=True)


def emulated(*sms):
    return pytest.mark.parametrize("card", sms, indirect=True)
