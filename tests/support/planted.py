"""Kernels that misbehave on purpose. They are importable, so that a trial's child process can unpickle them."""

import ctypes
import os
import time
from dataclasses import dataclass

from vllm_mixedq.kernels.autotune.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.autotune.case import Prepared


@dataclass(frozen=True)
class Planted(Candidate):
    """The CPU kernel, with the fault that `kernel` names."""

    def prepare(self, case, weight):
        if self.kernel == "wrong_scale":
            weight.scales[-1, -1] *= 1.5
        sound = OwnKernel("cpu").prepare(case, weight)

        def multiply(x, bias):
            if self.kernel == "crashes":
                ctypes.string_at(0)
            if self.kernel == "hangs":
                time.sleep(600)
            if self.kernel == "raises":
                raise RuntimeError("no kernel image is available")
            if self.kernel == "out_of_memory":
                raise MemoryError
            if self.kernel == "flaky" and os.environ.get("PLANTED_FAULT"):
                raise RuntimeError("CUDA error: out of memory")
            if self.kernel == "compiles":
                time.sleep(600)
            if self.kernel == "slow":
                time.sleep(0.005)
            out = sound.multiply(x, None if self.kernel == "drops_bias" else bias)
            if self.kernel == "wrong_at_an_edge" and len(x) == 127:
                out[-1, -1] = 0 if out[-1, -1].abs() > 0.5 else 1
            if self.kernel == "wraps_at_1024_rows":
                out[:, 1024:2048] = out[:, :1024]
            if self.kernel == "nan":
                out[0, 0] = float("nan")
            return out

        return Prepared(multiply, self.kernel)


@dataclass(frozen=True)
class PlantedStock(Planted):
    @property
    def is_stock(self):
        return True


@dataclass(frozen=True)
class OnlyInProcess(Candidate):
    """Fails in any process but the one that `config` names."""

    def prepare(self, case, weight):
        assert (os.getpid(),) == self.config
        return OwnKernel("cpu").prepare(case, weight)
