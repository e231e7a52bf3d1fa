"""The hardware that a recipe is resolved for."""

import re
from dataclasses import dataclass

from vllm_mixedq.errors import RecipeError, quoted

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
    """Read `cpu`, `sm90`, `sm_90a`, `90` or `9.0`."""
    name = name.strip().lower()
    if name in (CPU.name, OTHER.name):
        return Target(name)
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)[af]?", name, re.ASCII)
    if match and OLDEST_SM <= (sm := int(match[1] + match[2])) <= NEWEST_SM:
        return gpu(sm)
    raise RecipeError(
        f"unknown target {quoted(name)}. Use cpu, or sm{OLDEST_SM} to sm{NEWEST_SM}: sm75 is a T4, sm80 an A100, "
        "sm86 an A10, sm89 an L40S, sm90 an H100, sm100 a B200 and sm120 an RTX 5090."
    )


COMMON_CARDS: dict[int, dict[str, float]] = {
    75: {"T4": 15.0, "RTX 2080 Ti": 11.0},
    80: {"A100 40GB": 40.0, "A100 80GB": 80.0},
    86: {"A10": 22.5, "RTX 3090": 24.0, "RTX A6000": 48.0},
    89: {"L4": 22.5, "RTX 4090": 24.0, "L40S": 45.0},
    90: {"H100 80GB": 79.6, "H200": 140.4},
    100: {"B200": 179.0},
    103: {"B300": 268.0},
    120: {"RTX 5090": 31.8, "RTX PRO 6000": 95.6},
    121: {"GB10": 119.0},
}
"""Approximate GiB that each card's driver offers."""
