"""Sizes in bytes, as people write them."""

import math
import re

from vllm_mixedq.errors import MixedqError, quoted

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d{1,20}\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)


def parse_size(text: str) -> int:
    """Return the bytes in a size such as "20GiB" or "1.5GB"."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise MixedqError(f"cannot read the size {quoted(text)}. Write it as 20GiB, 1.5GB or 800MiB.")
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def size_text(size: float) -> str:
    """Return a size as `parse_size` reads it, rounded up so that it can be given back as a budget."""
    power = next((power for power in (3, 2, 1) if size >= 1024**power), 0)
    return f"{math.ceil(size / 1024**power * 100) / 100:g}{('B', 'KiB', 'MiB', 'GiB')[power]}"
