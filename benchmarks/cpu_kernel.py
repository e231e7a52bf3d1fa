"""How fast are the CPU kernels, against memory bandwidth, torch's linear and torch's own quantized kernels?

Candidates take turns, and between two turns of one the others read hundreds of megabytes, so every weight is cold.
A time is of a layer's whole call. At one token the native call is also timed alone, as the engine replays it.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from common import median_seconds, print_row, save
from torch import Tensor
from torch.nn.functional import linear

from vllm_mixedq import quantize_linear
from vllm_mixedq.kernels.cpu.kernel import supports_input_natively
from vllm_mixedq.kernels.cpu.library import Library, shared_library
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.schema import ceil_div, size_in_bytes

# Llama-3-8B's output and gate projections, and SmolLM2-135M's fused gate and up, and its down.
SHAPES = ("4096x4096", "14336x4096", "3072x576", "576x1536")
BATCHES = (1, 16, 256)
SCHEMES = ("fp8_block", "mxfp8", "int8_channel", "int8_g32", "int6_g128", "int5_g64", "int4_g128", "int4_g32")
SCHEMES += ("int4_g32_zp", "mxfp4", "nvfp4", "int3_g128", "int2_g128")
SCHEMES += ("int8_channel+int8_token", "int4_g128+int8_token")
TORCH_PEERS = {"int8_channel": "torch int8", "int4_g128": "torch int4"}
# A turn goes through this many weights. A batch of many tokens takes long enough with fewer.
TURN_WEIGHTS = 32 << 20
READ_BYTES = 128 << 20

Layer = Callable[[Tensor], Tensor]


def ours(dense: torch.nn.Linear, scheme: str) -> Layer:
    weight, _, input = scheme.partition("+")
    return quantize_linear(dense, weight, input or "none", "cpu")


def torch_linear(dense: torch.nn.Linear, dtype: torch.dtype) -> Layer:
    weight = dense.weight.to(dtype, copy=True)
    return lambda x: linear(x.to(dtype), weight)


def torch_int8(dense: torch.nn.Linear) -> Layer:
    codes, scales = torch.randint(-127, 128, dense.weight.shape, dtype=torch.int8), dense.weight[:, 0].clone()
    return lambda x: torch._weight_int8pack_mm(x, codes, scales)


def torch_int4(dense: torch.nn.Linear) -> Layer:
    rows, cols = dense.weight.shape
    group = 64 if cols % 128 else 128
    codes = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (rows, cols), dtype=torch.int32), 1)
    scales = torch.rand(cols // group, rows, 2).bfloat16()
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, codes, group, scales)


def readers() -> dict[str, Callable[[], object]]:
    """The faster one sets the bandwidth. Like our weights, their memory is in huge pages."""
    first, second = (Library().empty_bytes(READ_BYTES).view(torch.float32).fill_(1) for _ in range(2))
    return {"sum": first.sum, "mv": functools.partial(torch.mv, second.view(-1, 4096), torch.ones(4096))}


def one_turn(layers: Sequence[Layer], x: Tensor) -> None:
    for layer in layers:
        layer(x)


def native_turn(layers: Sequence[Layer], x: Tensor) -> Callable[[], object]:
    """Return a turn that makes only the layers' calls of the library."""
    library = shared_library()
    # A layer's first call goes through the op.
    one_turn(layers, x)
    with mock.patch.object(library, "multiply", wraps=library.multiply) as multiply:
        outputs = [layer(x) for layer in layers]
    calls = [functools.partial(library.multiply, *call.args) for call in multiply.call_args_list]

    def turn() -> object:
        for call in calls:
            call()
        # The calls write to these.
        return outputs

    return turn


def is_native(scheme: str) -> bool:
    weight, _, input = scheme.partition("+")
    return supports_input_natively(parse_weight(weight), parse_input(input or "none"))


@torch.inference_mode()
def measure_shape(shape: str, schemes: Sequence[str], batches: Sequence[int], rounds: int) -> list[dict[str, Any]]:
    rows, cols = map(int, shape.split("x"))
    dense = torch.nn.Linear(cols, rows, bias=False, dtype=torch.bfloat16)
    makers: dict[str, Callable[[torch.nn.Linear], Layer]] = {
        **{scheme: functools.partial(ours, scheme=scheme) for scheme in schemes},
        "bf16": functools.partial(torch_linear, dtype=torch.bfloat16),
        "fp32": functools.partial(torch_linear, dtype=torch.float32),
        "torch int8": torch_int8,
        "torch int4": torch_int4,
    }
    copies = {name: [make(dense) for _ in range(ceil_div(TURN_WEIGHTS, rows * cols))] for name, make in makers.items()}
    reads, results = readers(), []
    for batch in batches:
        x, count = torch.randn(batch, cols).bfloat16(), ceil_div(TURN_WEIGHTS, rows * cols * ceil_div(batch, 16))
        candidates = {name: functools.partial(one_turn, layers[:count], x) for name, layers in copies.items()}
        if batch == 1:
            candidates |= {f"native {name}": native_turn(copies[name], x) for name in schemes if is_native(name)}
        seconds = median_seconds(candidates | reads, max(min(rounds, 3), round(rounds / batch**0.5)))
        bandwidth = READ_BYTES / min(seconds[name] for name in reads)
        for name in copies:
            row = {"shape": shape, "m": batch, "kernel": name, "microseconds": round(seconds[name] / count * 1e6, 1)}
            row["gflops"] = round(2 * batch * rows * cols * count / seconds[name] / 1e9)
            row |= {
                f"speedup_over_{candidate}": round(seconds[candidate] / seconds[name], 2)
                for candidate in ("bf16", "fp32")
            }
            if name in TORCH_PEERS:
                row["speedup_over_torch"] = round(seconds[TORCH_PEERS[name]] / seconds[name], 2)
            if batch == 1 and name in schemes:
                size = size_in_bytes(parse_weight(name.partition("+")[0]), rows, cols)
                row["read_gb_per_s"] = round(bandwidth / 1e9, 1)
                row["share_of_read_bandwidth"] = round(size * count / seconds[name] / bandwidth, 2)
                if native_seconds := seconds.get(f"native {name}"):
                    row["native_share_of_read_bandwidth"] = round(size * count / native_seconds / bandwidth, 2)
            results.append(row)
    return results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument("--size", type=int, help="one square shape, in place of --shapes")
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES)
    parser.add_argument("--schemes", nargs="+", default=SCHEMES, metavar="WEIGHT[+INPUT]")
    parser.add_argument("--rounds", type=int, default=41, help="for one token; larger batches take fewer")


def measure(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    shapes = [f"{arguments.size}x{arguments.size}"] if arguments.size else arguments.shapes
    return [
        row for shape in shapes for row in measure_shape(shape, arguments.schemes, arguments.batches, arguments.rounds)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    rows = measure(arguments)
    for row in rows:
        print_row(row)
    save(arguments.save, rows, form=Library().isa, threads=torch.get_num_threads())


if __name__ == "__main__":
    main()
