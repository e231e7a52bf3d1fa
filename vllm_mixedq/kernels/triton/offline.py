"""Compile a planned launch for any SM with no driver, and read what the compiler made of it."""

import functools
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from vllm_mixedq.kernels.base import GroupedOperands, Operands, Routing
from vllm_mixedq.kernels.triton.launch.runner import TritonLaunch
from vllm_mixedq.kernels.triton.sass import TENSOR_CORE, Instruction, main_loop, parse, wgmma_hazards
from vllm_mixedq.numerics.packing import packed_length
from vllm_mixedq.numerics.stacks import map_tensors
from vllm_mixedq.numerics.weights import QuantizedWeight
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.schema import ceil_div
from vllm_mixedq.schemes.targets import gpu

_SCALE_DTYPES = {Scale.FP32: torch.float32, Scale.HALF: torch.bfloat16}


@dataclass(frozen=True, kw_only=True)
class Binary:
    """A compiled kernel."""

    registers: int
    stack_bytes: int
    """Local memory for each thread, which is where spilled registers go."""
    shared_bytes: int
    scratch_bytes: int
    """Global memory that a launch would ask Triton's process-wide allocator for."""
    tensor_memory_columns: int
    num_warps: int
    ptx: str
    sass: str

    @functools.cached_property
    def _instructions(self) -> list[Instruction]:
        return parse(self.sass)

    @property
    def wgmma_hazards(self) -> list[str]:
        """The instructions that write a register which a running `wgmma` may still use. There must be none."""
        return [str(instruction) for instruction in wgmma_hazards(self._instructions)]

    @property
    def opcodes(self) -> Counter[str]:
        return Counter(instruction.opcode for instruction in self._instructions)

    @property
    def tensor_core_opcodes(self) -> set[str]:
        return {opcode for opcode in self.opcodes if TENSOR_CORE.match(opcode)}

    @property
    def main_loop(self) -> Counter[str]:
        """The opcodes of the innermost loop that uses the tensor cores."""
        return Counter(instruction.opcode for instruction in main_loop(self._instructions))


def empty_operands(
    weight: str,
    input: str,
    sm: int,
    shape: tuple[int, int, int],
    dtype: torch.dtype = torch.bfloat16,
    device: str = "meta",
) -> Operands:
    """Return operands of shape (M, N, K), with a bias, that are fit to plan with but hold no values."""
    num_tokens, rows, cols = shape
    scheme, input_scheme = parse_weight(weight), parse_input(input)
    assert scheme is not None
    empty = functools.partial(torch.empty, dtype=torch.uint8, device=device)
    block, bits = scheme.block_shape(rows, cols), scheme.element.bits
    grid = ceil_div(rows, block[0]), ceil_div(cols, block[1])
    quantized = QuantizedWeight(
        scheme,
        rows,
        cols,
        block,
        empty(rows, packed_length(cols, bits)),
        empty(grid, dtype=_SCALE_DTYPES.get(scheme.scale, torch.uint8)),
        empty(grid[1], packed_length(grid[0], bits)) if scheme.zero_point else None,
        empty(1, dtype=torch.float32) if scheme.global_scale else None,
    )
    input_scale = empty(1, dtype=torch.float32) if input_scheme and input_scheme.static else None
    x, bias = empty(num_tokens, cols, dtype=dtype), empty(rows, dtype=dtype)
    return Operands(x, quantized, bias, input_scheme, input_scale, gpu(sm))


def empty_grouped_operands(one_expert: Operands, num_experts: int, pairs_per_row: int) -> GroupedOperands:
    """Return a stack of experts like these `empty_operands`, with biases and pair scales."""
    x, num_pairs = one_expert.x, len(one_expert.x) * pairs_per_row
    weight = map_tensors(one_expert.weight, lambda tensor: tensor.new_empty(num_experts, *tensor.shape))
    return GroupedOperands(
        x=x,
        weight=weight,
        bias=x.new_empty(num_experts, weight.rows),
        routing=Routing(x.new_empty(num_pairs, dtype=torch.int32), num_experts),
        pair_scales=x.new_empty(num_pairs, dtype=torch.float32),
        out=x.new_empty(num_pairs, weight.rows),
        input=one_expert.input,
        input_scale=one_expert.input_scale,
        target=one_expert.target,
    )


def specialize(launch: TritonLaunch, sm: int) -> str:
    """Return the JIT's key for the launch. Launches of one function that have equal keys share a binary."""
    _, specialization, options = _binder(launch.function, sm)[1](**launch.arguments)
    return f"{launch.function.__name__} {specialization} {options}"


def compile_launch(launch: TritonLaunch, sm: int) -> Binary:
    """Return the binary that the JIT would compile on that SM, using its binder for constants and alignment."""
    backend, bind = _binder(launch.function, sm)
    bound, specialization, options = bind(**launch.arguments)
    options, *source = launch.function._pack_args(backend, options, bound, specialization, options)
    kernel = triton.compile(ASTSource(launch.function, *source), target=backend.target, options=options.__dict__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        listing = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    usage = re.search(r"REG:(\d+) STACK:(\d+)", listing)
    assert usage is not None, listing
    metadata = kernel.metadata
    return Binary(
        registers=int(usage[1]),
        stack_bytes=int(usage[2]),
        shared_bytes=metadata.shared,
        scratch_bytes=metadata.global_scratch_size,
        tensor_memory_columns=metadata.tmem_size or 0,
        num_warps=metadata.num_warps,
        ptx=kernel.asm["ptx"],
        sass=listing,
    )


@functools.cache
def _binder(function: Any, sm: int) -> tuple[Any, Any]:
    backend = make_backend(GPUTarget("cuda", sm, 32))
    return backend, create_function_from_signature(function.signature, function.params, backend)
