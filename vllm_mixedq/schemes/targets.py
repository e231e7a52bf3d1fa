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
