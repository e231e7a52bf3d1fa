"""How much CPU time does one layer's call take on the host, outside a CUDA graph?

With no card, a stand-in driver takes the launches. The figures then count the layer's Python, the custom op's
dispatch, the checks, the allocations (from the CPU's allocator) and Triton's launcher. They leave out the time inside
the real driver, the CUDA allocator, and the C side of the `cuda` kernel. With a card, they count all of it.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import stand_in_driver
import torch
import triton
from common import print_row, save

from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.base import Operands, Routing
from vllm_mixedq.kernels.layers.packed_weight import PackedWeight
from vllm_mixedq.kernels.triton.offline import empty_grouped_operands, empty_operands
from vllm_mixedq.numerics.weights import QuantizedWeight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_MAJOR, _MINOR = torch.cuda.get_device_capability() if DEVICE == "cuda" else (9, 0)
SM = 10 * _MAJOR + _MINOR
DENSE_SHAPE, EXPERT_SHAPE, NUM_EXPERTS, TOP_K = (4096, 4096), (1536, 2048), 16, 8
# Layer, kernel, weight and input.
CASES = {
    "int5": ("dense", "triton", "int5_g64_zp", "none"),
    "int4": ("dense", "triton", "int4_g128", "none"),
    "fp8": ("dense", "triton", "fp8_block", "fp8_g128"),
    "fp8-cuda": ("dense", "cuda", "fp8_block", "fp8_g128"),
    "int5-cuda": ("dense", "cuda", "int5_g64_zp", "none"),
    "int5-experts-cuda": ("experts", "cuda", "int5_g64_zp", "none"),
    "int5-experts": ("experts", "triton", "int5_g64_zp", "none"),
    "fp8-experts": ("experts", "triton", "fp8_block", "fp8_g128"),
}
_CALLS_IN_A_ROUND = 20
_NEW_SIZES = 15

Calls = dict[str, Callable[[], object]]


def pack(weight: QuantizedWeight, kernel: str, like: Operands) -> PackedWeight:
    spec = ops.OpSpec.for_weight(weight, [ops.KernelRange(kernel)], input=like.input, target=like.target)
    return PackedWeight(weight, spec)


def dense_layer(kernel: str, weight: str, input: str) -> Callable[[int], Calls]:
    """Return a function that gives the layer's calls for a number of tokens: eager, and as a compiled graph's op."""
    operands = empty_operands(weight, input, SM, (1, *DENSE_SHAPE), device=DEVICE)
    packed = pack(operands.weight, kernel, operands)
    arguments = packed.weight, packed.weight_scale, packed.weight_zeros, None, None, None, str(packed.spec)

    def calls_for(tokens: int) -> Calls:
        x = operands.x.new_empty(tokens, DENSE_SHAPE[1])
        return {"eager": lambda: packed.multiply(x, None), "op": lambda: ops.linear(x, *arguments)}

    return calls_for


def experts_layer(kernel: str, weight: str, input: str) -> Callable[[int], Calls]:
    """Do the same for the first of a layer's two multiplications, which also sorts. vLLM always calls it eagerly."""
    one = empty_operands(weight, input, SM, (1, *EXPERT_SHAPE), device=DEVICE)
    stack = pack(empty_grouped_operands(one, NUM_EXPERTS, TOP_K).weight, kernel, one)

    def calls_for(tokens: int) -> Calls:
        x, out = one.x.new_empty(tokens, EXPERT_SHAPE[1]), one.x.new_empty(tokens * TOP_K, EXPERT_SHAPE[0])
        ids = torch.arange(tokens * TOP_K, dtype=torch.int32, device=DEVICE) % NUM_EXPERTS
        return {
            "eager": lambda: stack.multiply_grouped(
                x, Routing(ids, NUM_EXPERTS), top_k=TOP_K, bias=None, pair_scales=None, out=out
            )
        }

    return calls_for


def microseconds(call: Callable[[], object], count: int) -> float:
    """Return this thread's CPU time for each call. The calls are few, so that a card's queue never fills."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    start = time.thread_time()
    for _ in itertools.repeat(None, count):
        call()
    return (time.thread_time() - start) * 1e6 / count


def measure(name: str, batches: list[int], rounds: int) -> list[dict[str, object]]:
    layer, kernel, weight, input = CASES[name]
    input = input if SM >= 89 else "none"
    calls_for = (dense_layer if layer == "dense" else experts_layer)(kernel, weight, input)
    rows = []
    for tokens in batches:
        row = {"layer": layer, "kernel": kernel, "weight": weight, "input": input, "tokens": tokens}
        for way, call in calls_for(tokens).items():
            call()
            times = [microseconds(call, _CALLS_IN_A_ROUND) for _ in range(rounds)]
            row[f"{way}_microseconds"] = round(statistics.median(times), 1)
        if tokens > 256:
            # Near a large batch, the kernel is compiled but the batch size is new.
            firsts = [microseconds(calls_for(tokens + more)["eager"], 1) for more in range(1, _NEW_SIZES + 1)]
            row["first_call_microseconds"] = round(statistics.median(firsts))
        print_row(row)
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 600])
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        if DEVICE == "cpu":
            stand_in_driver.install(Path(folder), SM)
        rows = [row for name in arguments.cases for row in measure(name, arguments.batches, arguments.rounds)]
    driver = "stand-in" if DEVICE == "cpu" else torch.cuda.get_device_name()
    save(arguments.save, rows, driver=driver, sm=SM, triton=triton.__version__)


if __name__ == "__main__":
    main()
