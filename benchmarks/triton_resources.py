"""What the main Triton kernels cost on each SM, read from the compiler's output. It needs no GPU, and times nothing.

Usage: python benchmarks/triton_resources.py [--sm 90 ...] [--experts]
"""

import argparse

import torch
import triton

from vllm_mixedq.kernels.triton.devices import shared_memory_limit
from vllm_mixedq.kernels.triton.grouped_launch import plan_grouped
from vllm_mixedq.kernels.triton.launch import plan_launches
from vllm_mixedq.kernels.triton.offline import Binary, compile_launch, empty_grouped_operands, empty_operands
from vllm_mixedq.schemes.fallback import why_not_native
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.schema import ceil_div
from vllm_mixedq.schemes.targets import gpu

SMS = (75, 80, 86, 89, 90, 100, 120)
N, K = 4096, 4096
NUM_EXPERTS, TOP_K = 128, 8
BATCHES = (1, 4096)
COLUMNS = ("SM", "Weight", "Input", "M", "Tile", "Registers", "Shared KiB", "Warps", "Spills", "Loop", "Instruction")

_REGISTER_FILE = 65536
# The driver takes this much shared memory from each block, since SM80.
_RESERVED_SHARED_BYTES = 1024
_MOST_WARPS = {75: 32, 80: 64, 90: 64, 100: 64, 103: 64}


def main_pairs(sm: int) -> list[tuple[str, str]]:
    def is_native(weight: str, input: str) -> bool:
        scheme = parse_weight(weight)
        return scheme is not None and why_not_native(scheme, parse_input(input), gpu(sm)) is None

    block_input = "fp8_g128" if is_native("fp8_block", "fp8_g128") else "none"
    third = ("nvfp4", "nvfp4") if is_native("nvfp4", "nvfp4") else ("int8_channel", "int8_token")
    return [("fp8_block", block_input), ("int4_g128", "none"), third]


def occupancy(binary: Binary, sm: int) -> str:
    """Return the warps that registers and shared memory let a multiprocessor hold, out of its most."""
    most = _MOST_WARPS.get(sm, 48)
    reserved = _RESERVED_SHARED_BYTES if sm >= 80 else 0
    by_registers = _REGISTER_FILE // (ceil_div(binary.registers, 8) * 8 * 32 * binary.num_warps)
    by_shared = (shared_memory_limit(sm) + reserved) // (binary.shared_bytes + reserved)
    return f"{min(by_registers, by_shared, most // binary.num_warps) * binary.num_warps}/{most}"


def measure(sm: int, weight: str, input: str, num_tokens: int, experts: bool) -> tuple[object, ...]:
    operands = empty_operands(weight, input, sm, (num_tokens, N, K), torch.bfloat16 if sm >= 80 else torch.float16)
    if experts:
        launches = plan_grouped(empty_grouped_operands(operands, NUM_EXPERTS, TOP_K)).launches
    else:
        _, launches = plan_launches(operands)
    (launch,) = (launch for launch in launches if "TILES" in launch.arguments)
    binary, tiles = compile_launch(launch, sm), launch.arguments["TILES"]
    return (
        *(sm, weight, input, num_tokens, f"{tiles.block_m}x{tiles.block_n}x{tiles.block_k}"),
        *(binary.registers, ceil_div(binary.shared_bytes, 1024), occupancy(binary, sm), binary.stack_bytes),
        f"{binary.main_loop.total() or '-'}{'*' * tiles.persistent}",
        ", ".join(sorted(binary.tensor_core_opcodes)) or "none",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, nargs="+", default=SMS)
    parser.add_argument("--experts", action="store_true", help=f"the grouped GEMM, {TOP_K} of {NUM_EXPERTS} experts")
    options = parser.parse_args()
    print(f"Triton {triton.__version__}, N = {N}, K = {K}\n")
    print("|", " | ".join(COLUMNS), "|")
    print("|---" * len(COLUMNS) + "|")
    for sm in options.sm:
        for weight, input in main_pairs(sm):
            for num_tokens in BATCHES:
                print(
                    "|", " | ".join(map(str, measure(sm, weight, input, num_tokens, options.experts))), "|", flush=True
                )


if __name__ == "__main__":
    main()
