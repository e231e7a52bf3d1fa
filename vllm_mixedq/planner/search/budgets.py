"""The budget of a plan: bits, size, KL or speedup."""

import math
from typing import Literal, NamedTuple

from vllm_mixedq.errors import MixedqError
from vllm_mixedq.utils.sizes import parse_size, size_text

Kind = Literal["bits", "size", "max-kl", "speedup", "rank"]
"""`rank` is the bytes that a deployment leaves on one rank for the units."""


class Budget(NamedTuple):
    kind: Kind
    amount: float

    def __str__(self) -> str:
        if self.kind == "rank":
            return "this deployment"
        return f"--{self.kind} {size_text(self.amount) if self.kind == 'size' else format(self.amount, 'g')}"

    @property
    def is_in_bytes(self) -> bool:
        """Whether it counts all of the model's weights, the embedding and the head among them."""
        return self.kind in ("size", "rank")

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


def read_budget(
    *,
    bits: float | None,
    size: int | str | None,
    max_kl: float | None,
    speedup: float | None,
    has_deployment: bool = False,
) -> Budget:
    """Return the one budget that was given. A deployment's amount is not known until its model is."""
    given: dict[Kind, float | None] = {
        "bits": bits,
        "size": parse_size(size) if isinstance(size, str) else size,
        "max-kl": max_kl,
        "speedup": speedup,
    }
    budgets = [Budget(kind, amount) for kind, amount in given.items() if amount is not None]
    if len(budgets) + has_deployment != 1:
        raise MixedqError("give one budget: --bits, --size, --max-kl, --speedup, or --gpu with --context.")
    if has_deployment:
        return Budget("rank", math.inf)
    if not 0 < budgets[0].amount < math.inf:
        raise MixedqError(f"--{budgets[0].kind} is {budgets[0].amount}, and must be a finite number above zero.")
    return budgets[0]
