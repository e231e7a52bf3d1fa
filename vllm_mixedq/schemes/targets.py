"""The hardware that a recipe is resolved for."""

import re
from dataclasses import dataclass

from vllm_mixedq.errors import RecipeError, quoted
from vllm_mixedq.schemes.cards import find_card, nearest_cards
from vllm_mixedq.utils.sizes import parse_size

OLDEST_SM, NEWEST_SM = 75, 121
KNOWN_SMS = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)


@dataclass(frozen=True)
class Target:
    """An NVIDIA generation, the CPU, or any other device."""

    name: str
    sm: int = 0

    @property
    def label(self) -> str:
        return f"SM{self.sm}" if self.sm else "the CPU" if self == CPU else "this device"


CPU = Target("cpu")
OTHER = Target("other")


def gpu(sm: int) -> Target:
    return Target(f"sm{sm}", sm)


def parse_target(name: str) -> Target:
    """Read `cpu`, `sm90`, `sm_90a`, `90`, `9.0` or a card's name. A size after a colon is checked, and dropped."""
    name, has_memory, memory = name.strip().lower().partition(":")
    if target := find_target(name):
        if has_memory:
            parse_size(memory)
        return target
    nearest = nearest_cards(name)
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    raise RecipeError(
        f"unknown target {quoted(name)}.{hint} Use a card's name, cpu, or sm{OLDEST_SM} to sm{NEWEST_SM}: sm75 is a "
        "T4, sm80 an A100, sm86 an A10, sm89 an L40S, sm90 an H100, sm100 a B200 and sm120 an RTX 5090."
    )


def find_target(name: str) -> Target | None:
    """Return the target that a name means, if any."""
    name = name.strip().lower()
    if name in (CPU.name, OTHER.name):
        return Target(name)
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)[af]?", name, re.ASCII)
    if match and OLDEST_SM <= (sm := int(match[1] + match[2])) <= NEWEST_SM:
        return gpu(sm)
    card = find_card(name)
    return gpu(card.sm) if card else None
