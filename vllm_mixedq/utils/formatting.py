"""Text for messages and logs: byte sizes, counts, tables, and the cause of an exception."""

from collections.abc import Sequence

from vllm_mixedq.errors import printable

_MAX_CAUSE_LENGTH = 300


def format_bytes(count: float, decimals: int = 1, *, unit: str | None = None) -> str:
    """Return a size such as "1.5 GiB", in `unit` or else in the largest of KiB, MiB and GiB that it fills."""
    sizes = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}
    unit = unit or next((name for name, size in sizes.items() if abs(count) >= size), "KiB")
    return f"{count / sizes[unit]:.{decimals}f} {unit}"


def format_speedups(decode: float, prefill: float) -> str:
    """Return speeds against 16 bits to two digits, which is all that an estimate has."""
    first, second = (f"{speedup:#.2g}".rstrip(".") for speedup in (decode, prefill))
    return f"{first}x the speed of 16 bits in decode, {second}x in prefill"


def with_error(value: float, error: float | None, digits: int = 3) -> str:
    """Return "0.0419 +- 0.0019", or the value alone if it has no standard error."""
    return f"{value:.{digits}g}" + ("" if error is None else f" +- {error:.2g}")


def counted(count: int, noun: str) -> str:
    """Return "1 layer" or "2 layers"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_table(rows: Sequence[Sequence[str]], num_right_aligned: int) -> list[str]:
    """Return the lines of a table in plain columns, which stay whole in a log. The last few columns are numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    first_number = len(widths) - num_right_aligned
    return [
        "  ".join(
            cell.rjust(width) if index >= first_number else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def cause_of(failure: BaseException, *, all_lines: bool = False) -> str:
    """Return an exception's cause as a printable clause: one line, with no full stop, and never empty.

    Most libraries give the cause in the first line and advice after it. vLLM spreads it over `all_lines`.
    """
    text = (failure.strerror if isinstance(failure, OSError) else None) or str(failure)
    if not all_lines:
        text = text.strip().partition("\n")[0]
    return printable(" ".join(text.split())[:_MAX_CAUSE_LENGTH].rstrip(". ")) or type(failure).__name__
