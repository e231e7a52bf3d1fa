"""Fixtures for emulated and compiled libraries. Each is built once, into a temporary folder."""

import ctypes
import functools

import pytest

from benchmarks.cuda_resources import SETUP, build
from benchmarks.gpu import cuda_library
from tests.kernels.cuda.emulation import Card, build_emulated, emulated_card, real_sm
from vllm_mixedq.kernels.cuda.kernel import CudaKernel


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    """Return a function from an SM to the emulated library that serves it."""
    built = functools.cache(lambda sm: build_emulated(tmp_path_factory.mktemp("emulated"), sm))
    # These SMs compile the same source as an earlier one.
    return lambda sm: built({86: 80, 100: 90, 120: 89, 121: 89}.get(sm, sm))


@pytest.fixture(scope="session")
def nvcc_for():
    def choose(sm):
        try:
            return SETUP["choose_nvcc"]({sm})[0]
        except SETUP["BuildError"]:
            pytest.skip(f"no nvcc here compiles for SM{sm}")

    return choose


@pytest.fixture(scope="session")
def compiled_library(tmp_path_factory, nvcc_for):
    """Return a function from an SM to the library that setup.py builds for it."""
    return functools.cache(lambda sm: nvcc_for(sm) and build(sm, tmp_path_factory.mktemp("compiled")))


@pytest.fixture
def card(request, emulated_library, nvcc_for):
    if request.param != "real":
        return emulated_card(emulated_library(request.param), request.param)
    nvcc_for(real_sm())
    # The GPU report has built this one already.
    library = ctypes.CDLL(str(cuda_library.build(real_sm())))
    return Card(real_sm(), CudaKernel(library), "cuda", library)


@pytest.fixture
def last_blocks_only(card):
    """For tensors of over 4 GiB: the emulator then touches only the pages at their ends."""
    limit = card.library.emulator_run_last_blocks_only if card.device == "cpu" else lambda count: None
    limit(1)
    yield
    limit(0)
