"""Our CUDA kernels, built from this checkout with no pip. An installed library is left as it is."""

import ctypes
import functools
import hashlib
import os
import runpy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gpu import BUILD_FOLDER, ROOT
from vllm_mixedq.kernels.autotune.candidates import Candidate
from vllm_mixedq.kernels.autotune.case import Prepared
from vllm_mixedq.kernels.cuda.kernel import CudaKernel


@functools.cache
def _setup() -> dict[str, Any]:
    return runpy.run_path(str(ROOT / "setup.py"))


@functools.cache
def why_no_compiler(sm: int) -> str | None:
    try:
        _setup()["choose_nvcc"]({sm})
    except _setup()["BuildError"]:
        return f"no nvcc compiles for SM{sm}; point CUDA_HOME at a CUDA toolkit, 12.4 or later"
    return None


@functools.cache
def library_path(sm: int) -> Path:
    """Return where the library of today's sources goes, so that one of older sources is never loaded."""
    sources = [ROOT / "setup.py", *sorted((ROOT / "csrc/cuda").iterdir())]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    return BUILD_FOLDER / f"cuda-sm{sm}-{digest[:12]}.so"


def build(sm: int) -> Path:
    """Return the library, and compile it first if it is not there."""
    path = library_path(sm)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        _setup()["compile_cuda"](partial, {sm: False})
        partial.replace(path)
    return path


@functools.cache
def built_kernel(sm: int) -> CudaKernel:
    return CudaKernel(ctypes.CDLL(str(build(sm))))


@dataclass(frozen=True)
class BuiltCuda(Candidate):
    """The `cuda` kernel, from this checkout's sources."""

    sm: int = field(kw_only=True)

    def prepare(self, case: Any, weight: Any) -> Prepared:
        return case.prepared(built_kernel(self.sm), self.kernel, weight, self.config)
