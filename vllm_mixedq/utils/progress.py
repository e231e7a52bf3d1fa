"""The progress bar, on standard error. A terminal's is redrawn often, and a log file gets a line every 10 seconds."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def progress_bar(
    label: str, *, unit: str, total: int | None, items: Iterable[Any] | None = None, delay: float = 0
) -> Any:
    """Return a tqdm bar, which shows nothing in its first `delay` seconds or if `total` is 0."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(
        items,
        desc=label,
        total=total,
        unit=unit,
        delay=delay,
        disable=total == 0,
        mininterval=interval,
        miniters=1,
        unit_scale=(total or 0) >= 100_000,
    )


def with_progress(
    items: Iterable[T], label: str, unit: str = "layer", *, total: int | None = None, delay: float = 2
) -> Iterable[T]:
    """Yield `items` under a bar. Give `total` if they have no length."""
    return progress_bar(label, unit=unit, total=total, items=items, delay=delay)
