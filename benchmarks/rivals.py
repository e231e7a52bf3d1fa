"""The layer shapes that the GPU benchmarks use, and every kernel that can run them here."""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

# These benchmarks also run from a bare checkout, on a machine with only torch and Triton.
if importlib.util.find_spec("vllm_mixedq") is None:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from vllm_mixedq.kernels.machine import machine_for
from vllm_mixedq.kernels.race.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.race.case import Case, Prepared
from vllm_mixedq.numerics.weights import QuantizedWeight, dequantize
from vllm_mixedq.schemes import fallback, schema
from vllm_mixedq.schemes.kernels import Need, own_kernels, why_not
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.targets import CPU, gpu

# (N, K) of qkv, o, gate_up and down, or of the like layers.
SHAPES = {
    "llama-3-8b": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "llama-3-70b": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
    "qwen3-4b": [(6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728)],
    "deepseek-v3": [(2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048)],
    "gb10-report": [(16384, 5120)],  # reported to fail in CUTLASS on SM121
    "smollm2-135m": [(960, 576), (576, 576), (3072, 576), (576, 1536)],
}
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
TARGET = gpu(int("{}{}".format(*torch.cuda.get_device_capability()))) if DEVICE.type == "cuda" else CPU
DTYPE = torch.float16 if 0 < TARGET.sm < 80 else torch.bfloat16


@dataclass(frozen=True)
class Unquantized(Candidate):
    def prepare(self, case: Case, weight: QuantizedWeight) -> Prepared:
        values = dequantize(weight, case.dtype)
        return Prepared(lambda x, bias: torch.nn.functional.linear(x, values, bias), self.kernel)


@dataclass(frozen=True)
class ScaledMm(Candidate):
    """torch's rowwise FP8 GEMM after our input quantization: the rival that needs no vLLM."""

    @property
    def is_stock(self) -> bool:
        return True

    def prepare(self, case: Case, weight: QuantizedWeight) -> Prepared:
        from vllm_mixedq.kernels.triton.launch import plan_input_quantization, run

        codes, scales = weight.codes.view(torch.float8_e4m3fn).T, weight.scales.T

        def multiply(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            quantized, x_scales, launch = plan_input_quantization(x, schema.FP8_TOKEN, None)
            run(launch, x.device)
            return torch._scaled_mm(quantized, codes, x_scales.reshape(-1, 1), scales, bias, out_dtype=x.dtype)

        return Prepared(multiply, self.kernel)


def case_for(weight_name: str, rows: int, cols: int) -> Case:
    """The weight with the input that `auto` gives it on this device."""
    weight = parse_weight(weight_name)
    assert weight is not None
    chain = fallback.built_in_chain(weight, schema.automatic_input(weight), TARGET)
    input, _ = fallback.choose_input(weight, chain, TARGET)
    block = weight.block_shape(rows, cols)
    return Case(weight, input, TARGET, DTYPE, rows, cols, block, num_global_scales=int(weight.global_scale))


def candidates_for(case: Case) -> list[Candidate]:
    """Return what the engine would race, stock vLLM's choice first."""
    machine = machine_for(TARGET, None, in_engine=True)
    if importlib.util.find_spec("vllm") is None:
        need = Need(case.weight, case.input, case.cols)
        own = [OwnKernel(name) for name in own_kernels(TARGET) if not why_not(name, need, machine)]
        is_rowwise = (case.weight, case.input) == (schema.FP8_CHANNEL, schema.FP8_TOKEN)
        return [*[ScaledMm("scaled_mm")] * is_rowwise, *own]
    from vllm_mixedq.engine.kernel_choice import KernelChooser

    return KernelChooser(machine).candidates(case, None)
