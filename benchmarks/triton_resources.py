"""What the main Triton kernels cost on each SM, read from the compiler's output. It needs no GPU, and times nothing.

Usage: python benchmarks/triton_resources.py [--sm 90 ...] [--weights int5_g64_zp ...] [--experts | --humming]
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import torch
import triton

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import humming_offline
from benchmarks.gpu.lineup import case_of
from benchmarks.gpu.plan import Layer
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.triton import counts
from vllm_mixedq.kernels.triton.launch.grouped_launch import plan_grouped
from vllm_mixedq.kernels.triton.launch.kernel import TritonLaunch, plan_launches
from vllm_mixedq.kernels.triton.offline import compile_launch, empty_grouped_operands, empty_operands, specialize
from vllm_mixedq.schemes.fallback import why_not_native
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.schema import ceil_div
from vllm_mixedq.schemes.targets import gpu

SMS = (75, 80, 86, 89, 90, 100, 120)
N, K = 4096, 4096
NUM_EXPERTS, TOP_K = 128, 8
BATCHES = (1, 4096)
LLAMA_SHAPES = (
    *((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    *((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)),
)
"""(N, K) of the linear layers of Llama-3-8B, and then of 70B."""
COLUMNS = ("SM", "Weight", "Input", "M", "Tile", "Registers", "Shared KiB", "Warps", "Spills", "Loop", "Per weight")
COLUMNS += ("Humming", "KiB in flight", "Instruction")
LEGEND = """
Loop: instructions in the main loop; * marks a persistent one. Per weight: those over a thread's share of the weights.
KiB in flight: the least for each multiprocessor, over the layers of Llama-3-8B and 70B. All are counts, not times."""


def main_pairs(sm: int) -> list[tuple[str, str]]:
    def is_native(weight: str, input: str) -> bool:
        scheme = parse_weight(weight)
        return scheme is not None and why_not_native(scheme, parse_input(input), gpu(sm)) is None

    block_input = "fp8_g128" if is_native("fp8_block", "fp8_g128") else "none"
    last = ("nvfp4", "nvfp4") if is_native("nvfp4", "nvfp4") else ("int8_channel", "int8_token")
    integers = ("int3_g64_zp", "int4_g128", "int5_g64_zp", "int6_g64_zp")
    return [("fp8_block", block_input), *((weight, "none") for weight in integers), last]


def gemm_launch(sm: int, weight: str, input: str, shape: tuple[int, int, int], experts: bool = False) -> TritonLaunch:
    operands = empty_operands(weight, input, sm, shape, torch.bfloat16 if sm >= 80 else torch.float16)
    if experts:
        return counts.gemm_of(plan_grouped(empty_grouped_operands(operands, NUM_EXPERTS, TOP_K)).launches)
    return counts.gemm_of(plan_launches(operands._replace(bias=None))[1])


def decode_on_llama(sm: int, weight: str, input: str) -> tuple[float, int]:
    """Return the fewest bytes in flight and the most that are spilled, at one token, over `LLAMA_SHAPES`."""
    launches = [gemm_launch(sm, weight, input, (1, *shape)) for shape in LLAMA_SHAPES]
    distinct = {specialize(launch, sm): launch for launch in launches}
    binaries = {key: compile_launch(launch, sm) for key, launch in distinct.items()}
    least = min(counts.bytes_in_flight(launch, binaries[specialize(launch, sm)], sm) for launch in launches)
    return least, max(binary.stack_bytes for binary in binaries.values())


def hummings_count(sm: int, weight: str, input: str) -> str:
    case = case_of(Layer(weight, N, K, input), sm)
    assert isinstance(case, GemmCase)
    is_counted = sm in humming_offline.CARDS and case.weight.element.is_integer and case.input is None
    return f"{humming_offline.instructions_per_weight(case):.1f}" if is_counted else "-"


def measure(sm: int, weight: str, input: str, num_tokens: int, experts: bool, humming: bool) -> tuple[object, ...]:
    launch = gemm_launch(sm, weight, input, (num_tokens, N, K), experts)
    binary, tiles = compile_launch(launch, sm), launch.arguments["TILES"]
    is_decode = num_tokens == 1 and not experts
    in_flight, spills = decode_on_llama(sm, weight, input) if is_decode else (0, 0)
    loop = binary.main_loop.total()
    return (
        *(sm, weight, input, num_tokens, f"{tiles.block_m}x{tiles.block_n}x{tiles.block_k}"),
        *(binary.registers, ceil_div(binary.shared_bytes, 1024)),
        f"{counts.resident_blocks(binary, sm) * binary.num_warps}/{counts.most_warps(sm)}",
        max(spills, binary.stack_bytes),
        f"{loop or '-'}{'*' * tiles.persistent}",
        # A persistent loop also holds the code that stores a tile.
        f"{counts.instructions_per_weight(launch, binary):.1f}" if loop and not tiles.persistent else "-",
        hummings_count(sm, weight, input) if humming and is_decode else "-",
        f"{in_flight / 1024:.0f}" if is_decode else "-",
        ", ".join(sorted(binary.tensor_core_opcodes)) or "none",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, nargs="+", default=SMS)
    parser.add_argument("--weights", nargs="+", help="these schemes, with 16-bit activations, and not the main ones")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--experts", action="store_true", help=f"the grouped GEMM, {TOP_K} of {NUM_EXPERTS} experts")
    choice.add_argument("--humming", action="store_true", help="compile Humming too, for integers on SM80 and SM90")
    options = parser.parse_args()
    if options.humming and importlib.util.find_spec("humming") is None:
        parser.error("--humming needs Humming; install humming-kernels, or leave the option out")
    print(f"Triton {triton.__version__}, N = {N}, K = {K}\n")
    print("|", " | ".join(COLUMNS), "|")
    print("|---" * len(COLUMNS) + "|")
    for sm in options.sm:
        for weight, input in [(weight, "none") for weight in options.weights] if options.weights else main_pairs(sm):
            for num_tokens in BATCHES:
                row = measure(sm, weight, input, num_tokens, options.experts, options.humming)
                print("|", " | ".join(map(str, row)), "|", flush=True)
    print(LEGEND)


if __name__ == "__main__":
    main()
