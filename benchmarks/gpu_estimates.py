"""Estimate our GPU kernels' speed beside Humming's, Marlin's and bf16's. Nothing is run, so it needs no GPU or torch.

The figures come from the model that `mixedq plan` and `mixedq explain` use. `gpu_report.py` measures them on a card.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from vllm_mixedq.recipes.costs import estimate_on
from vllm_mixedq.schemes.cards import CARDS, Card
from vllm_mixedq.schemes.kernel_support import CUDA, TRITON, GemmSpec
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.roofline import GemmShape, Rates
from vllm_mixedq.schemes.schema import WeightScheme, size_in_bytes
from vllm_mixedq.schemes.targets import gpu
from vllm_mixedq.utils.formatting import format_table

# Llama-3-70B's qkv, o, gate_up and down.
SHAPES = GemmShape(10240, 8192), GemmShape(8192, 8192), GemmShape(57344, 8192), GemmShape(8192, 28672)
WEIGHTS = "int3_g64_zp", "int4_g64_zp", "int5_g64_zp", "int6_g64_zp"
DECODE_TOKENS, PREFILL_TOKENS = (1, 16), (256, 1024, 4096)


def microseconds(kernel: str, weight: WeightScheme | None, num_tokens: int, card: Card) -> float:
    """Return the estimated time of the four layers together."""
    gemm = None if weight is None else GemmSpec(weight, None)
    return sum(estimate_on(kernel, gemm, shape, num_tokens, gpu(card.sm), Rates.of_card(card)) for shape in SHAPES)


def rows(card: Card) -> Iterator[Sequence[str]]:
    yield (
        "weight",
        "kernel",
        *(f"bandwidth@{size}" for size in DECODE_TOKENS),
        *(f"vs {rival}@{size}" for rival in ("humming", "marlin") for size in DECODE_TOKENS),
        *(f"vs bf16@{size}" for size in (1, *PREFILL_TOKENS)),
    )
    for name in WEIGHTS:
        weight = parse_weight(name)
        assert weight is not None
        rivals = ("humming", "marlin") if weight.element.bits == 4 else ("humming",)
        yield from (row(name, kernel, rivals, card) for kernel in (CUDA, TRITON, *rivals))
    yield row("none", "bf16", (), card)


def row(name: str, kernel: str, rivals: Sequence[str], card: Card) -> Sequence[str]:
    weight = parse_weight(name)
    reading = sum(size_in_bytes(weight, shape.rows, shape.cols) for shape in SHAPES) / Rates.of_card(card).memory_bytes

    def speedup(rival: str, its_weight: WeightScheme | None, size: int) -> str:
        return f"{microseconds(rival, its_weight, size, card) / microseconds(kernel, weight, size, card):.2f}x"

    return (
        name,
        kernel,
        *(f"{reading / microseconds(kernel, weight, size, card):.0%}" for size in DECODE_TOKENS),
        *(
            speedup(rival, weight, size) if rival in rivals and rival != kernel else ""
            for rival in ("humming", "marlin")
            for size in DECODE_TOKENS
        ),
        *(speedup("bf16", None, size) for size in (1, *PREFILL_TOKENS)),
    )


def main() -> None:
    cards = {card.name: card for card in CARDS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", choices=cards, default="H100 80GB")
    card = cards[parser.parse_args().card]
    rates = Rates.of_card(card)
    print(f"ESTIMATES for {card.name}, from instructions and bytes. Nothing was measured.")
    print(
        f"Llama-3-70B's four linear layers, at {rates.memory_bytes / 1e6:.2f} TB/s and {rates.flops / 1e6:.0f} TFLOPS."
    )
    print("@N is a batch of N tokens. Above 1x is faster.\n")
    table = list(rows(card))
    print(*format_table(table, num_right_aligned=len(table[0]) - 2), sep="\n")


if __name__ == "__main__":
    main()
