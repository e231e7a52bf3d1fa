"""Progress on standard error, with the time left."""

import sys
from collections.abc import Collection, Iterable
from typing import TypeVar

T = TypeVar("T")


def with_progress(items: Collection[T], label: str, unit: str = "layer") -> Iterable[T]:
    """Work that ends within a few seconds shows nothing, and a log file gets a line every ten."""
    from tqdm import tqdm

    return tqdm(items, label, unit=unit, delay=2, mininterval=0.1 if sys.stderr.isatty() else 10)
