"""The budget of a plan: bits, size, KL or speedup."""

import math
import re
from typing import Literal, NamedTuple

from vllm_mixedq.errors import MixedqError, quoted

Kind = Literal["bits", "size", "max-kl", "speedup"]

_SIZE = re.compile(r"(\d{1,20}\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)


class Budget(NamedTuple):
    kind: Kind
    amount: float

    def __str__(self) -> str:
        return f"--{self.kind} {size_text(self.amount) if self.kind == 'size' else format(self.amount, 'g')}"

    def impossible(self, best: float) -> MixedqError:
        """Return the error for a budget that no plan meets. It names `best`, rounded so that it can be met."""
        if self.kind == "size":
            nearest = size_text(best)
        else:
            step = 10.0 ** (math.floor(math.log10(best)) - 3)
            steps = math.floor(best / step - 1e-9) if self.kind == "speedup" else math.ceil(best / step + 1e-9)
            nearest = format(steps * step, "g")
        times = " and estimates for the times that were not measured," if self.kind == "speedup" else ""
        return MixedqError(
            f"no plan meets {self}. With this menu, and the layers that are locked or stay as stored,{times} "
            f"the nearest is --{self.kind} {nearest}."
        )


def read_budget(*, bits: float | None, size: int | str | None, max_kl: float | None, speedup: float | None) -> Budget:
    """Return the one budget that was given."""
    given: dict[Kind, float | None] = {
        "bits": bits,
        "size": parse_size(size) if isinstance(size, str) else size,
        "max-kl": max_kl,
        "speedup": speedup,
    }
    budgets = [Budget(kind, amount) for kind, amount in given.items() if amount is not None]
    if len(budgets) != 1:
        raise MixedqError("give one budget: --bits, --size, --max-kl or --speedup.")
    if not 0 < budgets[0].amount < math.inf:
        raise MixedqError(f"--{budgets[0].kind} is {budgets[0].amount}, and must be a finite number above zero.")
    return budgets[0]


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
