"""Execute the kernels' inline PTX on NumPy arrays, so that the interpreter tests the text that a GPU runs."""

from collections.abc import Callable
from typing import Any

import numpy as np


def execute(text: str, operands: list[np.ndarray], num_results: int) -> list[np.ndarray]:
    """Run straight-line PTX whose results are `$0` onward, and whose uint32 operands follow them."""
    registers = {f"${num_results + index}": operand for index, operand in enumerate(operands)}
    for statement in text.strip("{}").split(";"):
        opcode, _, names = statement.strip().partition(" ")
        if opcode in ("", ".reg"):
            continue
        result, *sources = (name.strip("{} ") for name in names.split(","))
        if names.startswith("{"):
            high, whole = sources
            registers[result], registers[high] = ((registers[whole] >> shift).astype(np.uint16) for shift in (0, 16))
        else:
            values = (np.uint32(int(name, 0)) if name[0].isdigit() else registers[name] for name in sources)
            registers[result] = _INSTRUCTIONS[opcode](*values)
    return [registers[f"${index}"] for index in range(num_results)]


def _permute(low: np.ndarray, high: Any, selectors: Any) -> np.ndarray:
    result = np.zeros_like(low)
    for position in range(4):
        selector = int(selectors) >> (4 * position)
        byte = ((high if selector & 4 else low) >> (8 * (selector & 3))) & 0xFF
        result |= ((byte >> 7) * 0xFF if selector & 8 else byte) << (8 * position)
    return result


def _truth_table(first: np.ndarray, second: Any, third: Any, table: Any) -> np.ndarray:
    result = np.zeros_like(first)
    for row in range(8):
        if int(table) >> row & 1:
            result |= (first if row & 4 else ~first) & (second if row & 2 else ~second) & (third if row & 1 else ~third)
    return result


_INSTRUCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "and.b32": np.bitwise_and,
    "lop3.b32": _truth_table,
    "mov.b32": np.copy,
    "prmt.b32": _permute,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "xor.b32": np.bitwise_xor,
}
