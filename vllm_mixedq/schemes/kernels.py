"""What each kernel can run. It lives here, with no torch, so that `explain` makes the engine's own choice."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vllm_mixedq.errors import RecipeError, did_you_mean, quoted
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E4M3, INT4, INT8, Scale
from vllm_mixedq.schemes.fallback import why_not_native
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import WHOLE, InputScheme, WeightScheme
from vllm_mixedq.schemes.targets import CPU, OLDEST_SM, Target

TRITON, CUDA, NATIVE_CPU, REFERENCE = "triton", "cuda", "cpu", "reference"
STOCK_KERNELS = ("deep_gemm", "flashinfer", "cutlass", "marlin", "machete", "humming", "scaled_mm", "vllm")
"""vLLM's own. Only vLLM knows exactly what each runs, and it is asked at load."""
UNQUANTIZED = "unquantized"
"""What is reported for a 16-bit layer, which vLLM's own linear runs."""

_NEEDS_A_GPU = f"it needs an NVIDIA GPU of SM{OLDEST_SM} or later"


@dataclass(frozen=True)
class Machine:
    """Where layers run (`device`) and whose arithmetic they follow (`target`), which differ if a CPU stands in."""

    target: Target
    device: Target
    missing: Mapping[str, str] = field(default_factory=dict)
    """Why each kernel that is not installed, or is disabled, is so."""
    has_stock_kernels: bool = False


class Need(NamedTuple):
    """What a kernel is asked to run. `cols` is the layer's K on one rank, if that is known."""

    weight: WeightScheme
    input: InputScheme | None
    cols: int | None = None
    is_grouped: bool = False
    """It is a stack of experts."""
    is_looked_up: bool = False
    """It is an embedding, whose rows are read."""


def _why_not_triton(need: Need, machine: Machine) -> str | None:
    if machine.device != CPU and machine.device.sm < OLDEST_SM:
        return _NEEDS_A_GPU
    if need.weight.block[1] != WHOLE and need.weight.block[1] % 16:
        return "it needs groups that are a multiple of 16 wide"
    return why_not_native(need.weight, need.input, machine.target)


def _why_not_cuda(need: Need, machine: Machine) -> str | None:
    weight = need.weight
    if machine.device.sm < OLDEST_SM:
        return _NEEDS_A_GPU
    if need.is_grouped:
        return "it does not run experts"
    if weight.element != E4M3 or weight.scale is not Scale.FP32 or weight.block[1] not in (128, WHOLE):
        return "it reads only fp8_e4m3 weights, with fp32 scales for 128 columns or for whole rows"
    if need.input not in (None, schema.FP8_TOKEN, schema.FP8_G128, schema.FP8_STATIC):
        return f"it does not take {name_of(need.input)} inputs"
    if need.cols and need.cols % 16:
        return "it needs K to be a multiple of 16"
    return why_not_native(weight, need.input, machine.target)


def _why_not_native_cpu(need: Need, machine: Machine) -> str | None:
    return None if machine.device == CPU else "it runs only on a CPU"


def _why_not_stock(need: Need, machine: Machine) -> str | None:
    if machine.device.sm < OLDEST_SM:
        return _NEEDS_A_GPU
    if need.is_looked_up:
        return "an embedding's rows cannot be read from its layout"
    return None if machine.has_stock_kernels else "it is vLLM's, and runs only inside the engine"


_REFUSALS: dict[str, Callable[[Need, Machine], str | None]] = {
    TRITON: _why_not_triton,
    CUDA: _why_not_cuda,
    NATIVE_CPU: _why_not_native_cpu,
    REFERENCE: lambda need, machine: None,
    **dict.fromkeys(STOCK_KERNELS, _why_not_stock),
}
KERNELS = tuple(_REFUSALS)


def parse_kernel(name: str) -> str | None:
    """Return the kernel's name, or None for `auto`."""
    name = name.strip().lower()
    if name not in (*KERNELS, "auto"):
        raise RecipeError(
            f"unknown kernel {quoted(name)}.{did_you_mean(name, KERNELS)} The kernels are {', '.join(KERNELS)}."
        )
    return None if name == "auto" else name


def why_not(kernel: str, need: Need, machine: Machine) -> str | None:
    """Return why the kernel cannot run this on this machine, or None if it can."""
    return _REFUSALS[kernel](need, machine) or machine.missing.get(kernel)


def own_kernels(device: Target) -> tuple[str, ...]:
    """Return our kernels for a device, the likelier winner first. Triton has no tensor cores before SM80."""
    if device == CPU:
        return (NATIVE_CPU,)  # Triton is an interpreter here, and runs only when it is pinned
    return (TRITON, CUDA) if device.sm >= 80 else (CUDA, TRITON)


def usual_stock_kernel(need: Need, target: Target) -> str | None:
    """Return what stock vLLM picks for layers of ordinary sizes, which runs unless another kernel proves faster."""
    weight, input, sm = replace(need.weight, hadamard=False), need.input, target.sm
    is_fp8_block = weight.element == E4M3 and weight.block == (128, 128) and not weight.global_scale
    is_by_rows = weight.block[1] == WHOLE and weight.scale in (Scale.FP32, Scale.HALF)
    if need.is_grouped and input is not None:
        return _usual_kernel_for_quantized_pairs(weight, input, sm)
    if is_fp8_block and input == schema.FP8_G128 and sm >= 90:
        return "deep_gemm" if sm == 90 or weight.scale is Scale.UE8M0 else "cutlass"
    if is_by_rows and input and input.element == weight.element and input.group == WHOLE and not weight.zero_point:
        return "cutlass" if weight.element in (E4M3, INT8) else None
    if input is not None:
        return None
    if weight.element == E4M3 and (is_fp8_block or is_by_rows):
        return "humming" if sm == 90 else "marlin"
    is_usual_group = weight.block in ((1, 32), (1, 64), (1, 128), (1, WHOLE)) and weight.scale is Scale.HALF
    if is_usual_group and (weight.element == INT4 or (weight.element == INT8 and not weight.zero_point)):
        if need.is_grouped:
            return "humming" if sm == 90 else "marlin"
        return "machete" if sm == 90 and weight.block[1] != 32 else "marlin"
    if weight in (schema.MXFP4, schema.MXFP8) and sm >= 80:
        return "humming" if sm == 90 else "marlin"
    return None


def _usual_kernel_for_quantized_pairs(weight: WeightScheme, input: InputScheme, sm: int) -> str | None:
    """`vllm` is vLLM's Triton kernel for experts."""
    is_blackwell = 100 <= sm < 110
    if weight.element == E4M3 and weight.block == (128, 128) and input == schema.FP8_G128:
        return "flashinfer" if is_blackwell else "deep_gemm" if sm >= 120 and weight.scale is Scale.UE8M0 else "vllm"
    if weight.block[1] == WHOLE and not weight.zero_point and input.element == weight.element:
        if input == schema.FP8_TOKEN:
            return "cutlass" if sm == 90 or is_blackwell else "vllm"
        return "vllm" if input == schema.INT8_TOKEN else None
    return "flashinfer" if is_blackwell and (weight, input) == (schema.MXFP8, schema.MXFP8_INPUT) else None


def choose_kernel(
    need: Need, machine: Machine, pinned: str | None = None, candidates: Sequence[str] | None = None
) -> tuple[str, list[str]]:
    """Return the kernel that is expected to run this, and the reasons if that is the slow reference."""
    if pinned is not None:
        if reason := why_not(pinned, need, machine):
            raise RecipeError(
                f"kernel '{pinned}' cannot run {name_of(need.weight)} with input {name_of(need.input)}: {reason}. "
                "Remove `kernel`, or pin it only in the rules whose layers it can run."
            )
        return pinned, []
    if candidates is None:
        stock = usual_stock_kernel(need, machine.device) if machine.has_stock_kernels and machine.device.sm else None
        candidates = [*filter(None, [stock]), *own_kernels(machine.device)]
    reasons = []
    for kernel in candidates:
        reason = why_not(kernel, need, machine)
        if reason is None:
            return kernel, []
        reasons.append(f"kernel {kernel}: {reason}")
    return REFERENCE, reasons
