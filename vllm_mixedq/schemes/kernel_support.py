"""The list of kernels, and what each can run. It needs no torch, so `explain` makes the engine's own choice.

A new kernel is a `Kernel` subclass and one `KernelSpec` in `OWN_KERNELS`: see docs/dev/add-a-kernel.md.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from vllm_mixedq.errors import RecipeError, did_you_mean, quoted
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E4M3, Scale
from vllm_mixedq.schemes.fallback import Fallback, FallbackKind, why_not_native
from vllm_mixedq.schemes.kernel_costs import KernelCost, input_gain, mma_sync_share
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import WHOLE
from vllm_mixedq.schemes.targets import CPU, OLDEST_SM, Target
from vllm_mixedq.schemes.vllm_kernels import GemmSpec as GemmSpec
from vllm_mixedq.schemes.vllm_kernels import adapted_kernel

TRITON, CUDA, NATIVE_CPU, REFERENCE = "triton", "cuda", "cpu", "reference"
STOCK_KERNELS = ("deep_gemm", "flashinfer", "cutlass", "marlin", "machete", "humming", "scaled_mm", "vllm")
"""vLLM's kernels. Only vLLM knows exactly what each runs, and it is asked at load."""
STOCK_METHOD = "stock"
"""What is reported for a layer that is handed to stock vLLM's own quantization method."""
UNQUANTIZED = "unquantized"
"""What is reported for a 16-bit layer, which vLLM's own linear runs."""

DeviceKind = Literal["cpu", "gpu", "other"]
"""A "gpu" is an NVIDIA GPU of `OLDEST_SM` or later."""

_NEEDS_A_GPU = f"it needs an NVIDIA GPU of SM{OLDEST_SM} or later"
# A kernel that declares no cost is taken to be a slow one, so that no plan counts on it.
_UNKNOWN_COST = KernelCost(instructions=16, tile_tokens=64, flops_share=0.5, bandwidth_share=0.5)


@dataclass(frozen=True)
class Machine:
    """Where layers run (`device`) and whose arithmetic they follow (`target`), which differ if a CPU stands in."""

    target: Target
    device: Target
    missing: Mapping[str, str] = field(default_factory=dict)
    """The reason for each kernel that is not installed, or is disabled."""
    has_stock_kernels: bool = False

    def missing_candidates(self) -> dict[str, str]:
        """Return `missing` without the kernels that would run only if pinned, which are not worth a warning."""
        candidates = (*own_kernels(self.device), *STOCK_KERNELS)
        return {kernel: reason for kernel, reason in self.missing.items() if kernel in candidates}


@dataclass(frozen=True, kw_only=True)
class KernelSpec:
    """The declaration of one of our kernels. Recipes, `explain`, `doctor` and the autotuner all go by it."""

    name: str
    """What a recipe's `kernel` calls it: lower-case letters, digits and underscores."""
    import_path: str
    """Its `Kernel` subclass, as "module:Class". It is imported on first use."""
    devices: tuple[DeviceKind, ...]
    why_not: Callable[[GemmSpec, Machine], str | None] = lambda gemm, machine: None
    """Returns why it cannot run a layer on one of its `devices`, or None if it can."""
    priority: Callable[[Target], int | None]
    """Returns its rank on a device, highest first, or None if it runs there only when a recipe pins it."""
    cost: Callable[[GemmSpec, Target, float, float], KernelCost] = lambda *_: _UNKNOWN_COST
    """Returns what it spends on a GEMM with so many rows and tokens. `plan` and `explain` estimate its speed by it."""
    tuned_cost: Callable[[GemmSpec, Target, float, float], KernelCost | None] = lambda *_: None
    """Returns the same for a launch configuration that it gets only by autotuning, if it has one there."""
    mixes: bool = False
    """Whether it can run a layer's parts together, whatever their schemes, through `Kernel.multiply_mixed`."""
    package: str | None = None
    """A Python package without which it is not available."""
    library: str | None = None
    """A native library from setup.py, kernels/_NAME.so, without which it is not available."""

    def runs_on(self, device: Target) -> bool:
        return _kind_of(device) in self.devices


def _kind_of(device: Target) -> DeviceKind:
    return "cpu" if device == CPU else "gpu" if device.sm >= OLDEST_SM else "other"


def _why_not_triton(gemm: GemmSpec, machine: Machine) -> str | None:
    if gemm.weight.block[1] != WHOLE and gemm.weight.block[1] % 16:
        return "it needs groups that are a multiple of 16 wide"
    return why_not_native(gemm.weight, gemm.input, machine.target)


def _why_not_cuda(gemm: GemmSpec, machine: Machine) -> str | None:
    weight = gemm.weight
    if weight.element != E4M3:
        return _why_not_cuda_packed(weight, gemm.input)
    if weight.scale is not Scale.FP32 or weight.block[1] not in (128, WHOLE):
        return "it reads fp8_e4m3 weights only with fp32 scales for 128 columns or for whole rows"
    if gemm.input not in (None, schema.FP8_TOKEN, schema.FP8_G128, schema.FP8_STATIC):
        return f"it does not take {name_of(gemm.input)} inputs"
    if gemm.cols and gemm.cols % 16:
        return "it needs K to be a multiple of 16"
    return why_not_native(weight, gemm.input, machine.target)


def _why_not_cuda_packed(weight: schema.WeightScheme, input: schema.ActivationScheme | None) -> str | None:
    height, width = weight.block
    if not weight.element.is_integer:
        if replace(weight, hadamard=False) not in (schema.MXFP4, schema.NVFP4):
            return "it reads only fp8_e4m3, integer, mxfp4 and nvfp4 weights"
    elif weight.scale not in (Scale.HALF, Scale.FP32):
        return "it reads integers only with 16-bit or fp32 scales"
    elif width != WHOLE and (width < 32 or width & (width - 1)):
        return "it needs groups whose width is a power of two, from 32"
    elif height != 1 and (width != WHOLE or weight.zero_point):
        return "it needs each row to have its own groups and zero points"
    return None if input is None else "it quantizes activations only for fp8_e4m3 weights"


def _triton_cost(gemm: GemmSpec, device: Target, num_rows: float, num_tokens: float) -> KernelCost:
    """Return the counts that benchmarks/triton_resources.py gives for groups of 64 with zero points."""
    has_tensor_cores, has_async_mma = device.sm >= 80, 90 <= device.sm < 120
    flops_share = 0.65 * input_gain(gemm) if has_tensor_cores else 0.1
    if gemm.input is not None and gemm.input.element == gemm.weight.element:
        return KernelCost(flops_share=flops_share, bandwidth_share=0.95)
    bits = gemm.weight.element.bits
    if num_tokens > 32:
        instructions, tile_rows = 7.3 if has_async_mma else 14.0, 64 if num_tokens <= 64 else 256
    else:
        instructions, tile_rows = 4.1 if bits in (2, 4, 8) else 5.3, 32 if has_async_mma and num_tokens <= 16 else 64
    return KernelCost(
        # With no tensor cores, each of a tile's eight tokens takes a multiplication.
        instructions=instructions + (0 if has_tensor_cores else 8),
        tile_tokens=128 if bits in (4, 8) else 64,
        tile_rows=tile_rows,
        flops_share=flops_share,
        bandwidth_share=0.95,
    )


def _slab_cost(gemm: GemmSpec, device: Target, num_rows: float, num_tokens: float) -> KernelCost | None:
    """Return the cost of decoding the weight to 16 bits for cuBLAS, where our GPU kernels can do that."""
    is_possible = gemm.input is None and not gemm.is_grouped and num_tokens > 256
    return KernelCost(scratch_bytes=2, num_launches=2) if is_possible else None


# From benchmarks/cuda_resources.py, up to 8 tokens. Each further token adds 1/36, up to a tile's 64.
_CUDA_INSTRUCTIONS = {2: 2.75, 3: 2.84, 4: 2.7, 5: 2.93, 6: 2.91, 7: 3.02, 8: 3.77}
_CUDA_FP4_INSTRUCTIONS, _CUDA_W8A16_INSTRUCTIONS, _CUDA_W8A8_INSTRUCTIONS = 2.9, 3.4, 2.6


def _cuda_cost(gemm: GemmSpec, device: Target, num_rows: float, num_tokens: float) -> KernelCost:
    element, share = gemm.weight.element, mma_sync_share(device)
    if element == E4M3:
        instructions = _CUDA_W8A8_INSTRUCTIONS if gemm.input else _CUDA_W8A16_INSTRUCTIONS
    elif slabs := _slab_cost(gemm, device, num_rows, num_tokens):
        return slabs
    else:
        instructions = _CUDA_INSTRUCTIONS[element.bits] if element.is_integer else _CUDA_FP4_INSTRUCTIONS
    return KernelCost(
        instructions=instructions + max(0.0, min(num_tokens, 64) - 8) / 36,
        tile_tokens=128 if element == E4M3 and not gemm.is_grouped else 64,
        # A warp takes 32 rows. Where there are more than fill a large card, neighbours share the input in L1.
        tile_rows=128 if num_tokens > 16 or num_rows > 1 << 15 else 64 if num_rows > 1 << 14 else 32,
        # Where `mma.sync` is the slower instruction, it also converts FP8 activations to fp16.
        flops_share=0.85 * share * (input_gain(gemm) if share == 1 else 1),
    )


def _cpu_cost(gemm: GemmSpec, device: Target, num_rows: float, num_tokens: float) -> KernelCost:
    """Return the shares that benchmarks/cpu_report.py measures. Each group's sums are scaled, so small ones cost."""
    element, group = gemm.weight.element, gemm.weight.block[1]
    instructions, group_share = {16: (1.8, 0.85), 32: (1.2, 0.95)}.get(group, (1.0, 1.0))
    gain = 1.5 if gemm.input == schema.INT8_TOKEN and element.is_integer and element.bits <= 4 else 1.0
    if not element.is_integer and element.bits > 4:
        # These are multiplied in float32, and the rest as integers.
        instructions, gain = 2.2, 0.57
    return KernelCost(instructions=instructions, tile_tokens=96, flops_share=group_share * gain, bandwidth_share=0.85)


def _reference_cost(gemm: GemmSpec, device: Target, num_rows: float, num_tokens: float) -> KernelCost:
    """Return the cost of some twenty torch operations over the whole weight, and then a GEMM in float32."""
    return KernelCost(scratch_bytes=20, flops_share=0.3 if device == CPU else 0.06, num_launches=20)


OWN_KERNELS = (
    KernelSpec(
        name=TRITON,
        import_path="vllm_mixedq.kernels.triton.launch.kernel:TritonKernel",
        devices=("gpu", "cpu"),
        why_not=_why_not_triton,
        # On a CPU it runs in Triton's interpreter, and before SM80 without tensor cores.
        priority=lambda device: None if device == CPU else 30 if device.sm >= 80 else 10,
        cost=_triton_cost,
        tuned_cost=_slab_cost,
        package="triton",
    ),
    KernelSpec(
        name=CUDA,
        import_path="vllm_mixedq.kernels.cuda.kernel:CudaKernel",
        devices=("gpu",),
        why_not=_why_not_cuda,
        priority=lambda device: 20,
        cost=_cuda_cost,
        mixes=True,
        library="cuda",
    ),
    KernelSpec(
        name=NATIVE_CPU,
        import_path="vllm_mixedq.kernels.cpu.kernel:CpuKernel",
        devices=("cpu",),
        priority=lambda device: 20,
        cost=_cpu_cost,
        library="cpu",
    ),
    KernelSpec(
        name=REFERENCE,
        import_path="vllm_mixedq.kernels.reference:ReferenceKernel",
        devices=("gpu", "cpu", "other"),
        priority=lambda device: None,
        cost=_reference_cost,
        mixes=True,
    ),
)
KERNEL_SPECS = {spec.name: spec for spec in OWN_KERNELS}
KERNELS = (*KERNEL_SPECS, *STOCK_KERNELS)
"""Every name that a recipe's `kernel` takes."""


def _why_not_stock(gemm: GemmSpec, machine: Machine) -> str | None:
    if machine.device.sm < OLDEST_SM:
        return _NEEDS_A_GPU
    if gemm.is_looked_up:
        return "an embedding's rows cannot be read from its layout"
    return None if machine.has_stock_kernels else "it is vLLM's, and runs only inside the engine"


def parse_kernel(name: str) -> str | None:
    """Return the kernel's name, or None for `auto`."""
    name = name.strip().lower()
    if name not in (*KERNELS, "auto"):
        raise RecipeError(
            f"unknown kernel {quoted(name)}.{did_you_mean(name, KERNELS)} The kernels are {', '.join(KERNELS)}."
        )
    return None if name == "auto" else name


def why_not(kernel: str, gemm: GemmSpec, machine: Machine) -> str | None:
    """Return why the kernel cannot run this on this machine, or None if it can."""
    if kernel in STOCK_KERNELS:
        return _why_not_stock(gemm, machine) or machine.missing.get(kernel)
    spec = KERNEL_SPECS[kernel]
    if not spec.runs_on(machine.device):
        return _NEEDS_A_GPU if "gpu" in spec.devices else "it runs only on a CPU"
    return spec.why_not(gemm, machine) or machine.missing.get(kernel)


def own_kernels(device: Target) -> tuple[str, ...]:
    """Return our kernels that are candidates on a device, by priority.

    An unsupported accelerator gets the GPU kernels, so that their `why_not` explains the fallback to the reference.
    """
    kind = "cpu" if device == CPU else "gpu"
    ranks = {spec.name: spec.priority(device) for spec in OWN_KERNELS if kind in spec.devices or spec.runs_on(device)}
    ranked = {name: rank for name, rank in ranks.items() if rank is not None}
    return tuple(sorted(ranked, key=ranked.__getitem__, reverse=True))


def choose_kernel(
    gemm: GemmSpec, machine: Machine, pinned: str | None = None, candidates: Sequence[str] | None = None
) -> tuple[str, list[Fallback]]:
    """Return the kernel that is expected to run this, and the reasons if that is the slow reference."""
    if pinned is not None:
        if reason := why_not(pinned, gemm, machine):
            raise RecipeError(
                f"kernel '{pinned}' cannot run {name_of(gemm.weight)} with input {name_of(gemm.input)}: {reason}. "
                "Remove `kernel`, or pin it only in the rules whose layers it can run."
            )
        return pinned, []
    if candidates is None:
        stock = adapted_kernel(gemm, machine.device) if machine.has_stock_kernels else None
        candidates = [*filter(None, [stock]), *own_kernels(machine.device)]
    reasons = []
    for kernel in candidates:
        reason = why_not(kernel, gemm, machine)
        if reason is None:
            return kernel, []
        reasons.append(Fallback(FallbackKind.KERNEL, kernel, reason))
    return REFERENCE, reasons
