"""How fast is the native CPU kernel, against memory bandwidth and against torch's bf16 linear?

Each timing is one pass over enough copies of the layer to overflow the cache, so every weight comes from memory.
"""

import argparse
import copy
from pathlib import Path

import torch
from common import median_seconds, print_row, save

from vllm_mixedq import quantize_linear
from vllm_mixedq.kernels.ops import kernel_named

COLD_BYTES = 512 << 20


def measure(size: int, scheme: str, batch: int, rounds: int) -> dict[str, object]:
    dense = torch.nn.Linear(size, size, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    quantized = quantize_linear(dense, scheme, kernel="cpu")
    ours = [copy.deepcopy(quantized) for _ in range(COLD_BYTES // size**2)]
    theirs = [copy.deepcopy(dense) for _ in range(len(ours) // 2)]
    memory = torch.ones(COLD_BYTES // 4)
    x = torch.randn(batch, size, dtype=torch.bfloat16)
    rivals = {
        "ours": lambda: [layer(x) for layer in ours],
        "bf16": lambda: [layer(x) for layer in theirs],
        "read": memory.sum,
    }
    seconds = median_seconds(rivals, rounds)
    ours_seconds, bf16_seconds = seconds["ours"] / len(ours), seconds["bf16"] / len(theirs)
    bandwidth = COLD_BYTES / seconds["read"]
    return {
        "scheme": scheme,
        "m": batch,
        "microseconds": round(ours_seconds * 1e6),
        "gflops": round(2 * batch * size**2 / ours_seconds / 1e9),
        "read_gb_per_s": round(bandwidth / 1e9, 1),
        "share_of_read_bandwidth": round(size**2 / ours_seconds / bandwidth, 2),
        "speedup_over_bf16": round(bf16_seconds / ours_seconds, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--schemes", nargs="+", default=["fp8_block", "fp8_channel", "fp8_tensor"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    rows = []
    for scheme in arguments.schemes:
        for batch in arguments.batches:
            rows.append(measure(arguments.size, scheme, batch, arguments.rounds))
            print_row(rows[-1])
    save(arguments.save, rows, size=arguments.size, form=kernel_named("cpu").form, threads=torch.get_num_threads())


if __name__ == "__main__":
    main()
