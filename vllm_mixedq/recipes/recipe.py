"""A recipe, once it has been read and checked."""

from dataclasses import dataclass, field
from typing import Literal

from vllm_mixedq.recipes.patterns import NameSet
from vllm_mixedq.schemes.schema import InputScheme, Rounding, WeightScheme
from vllm_mixedq.schemes.targets import Target

FORMAT_VERSION = 1

WeightChain = tuple[WeightScheme | None, ...]
Fusing = Literal["promote", "split", "error"]


@dataclass(frozen=True)
class InputChoice:
    """One input, which falls back along the built-in chain, or a chain that the user wrote."""

    chain: tuple[InputScheme | None, ...]
    is_written_chain: bool


@dataclass(frozen=True)
class Settings:
    """What the defaults ask for, or a rule merged over them.

    With no `weight`, a 16-bit checkpoint gets `fp8_block` and a quantized one stays as stored.
    No `input` is `auto`, and no `kernel` leaves the choice open.
    """

    weight: WeightChain | Literal["stored"] | None = None
    input: InputChoice | None = None
    kernel: str | None = None
    hadamard: bool = False
    rounding: Rounding = "rtn"


@dataclass(frozen=True)
class Rule:
    """A `+:` rule; or, with no settings, a `-:` rule or an ignore entry. `text` is as the user wrote it."""

    text: str
    where: str
    settings: Settings | None


@dataclass(frozen=True)
class Recipe:
    source: str = "the default recipe"
    defaults: Settings = Settings()
    rules: tuple[Rule, ...] = ()
    matcher: NameSet = field(default_factory=NameSet, repr=False, compare=False)
    """Takes names to positions in `rules`."""
    fused: Fusing = "promote"
    strict: bool = False
    target: Target | None = None

    def fingerprint(self) -> str:
        """Return text that differs whenever two recipes could build different models."""
        rules = [(rule.text, rule.settings) for rule in self.rules]
        return repr((self.defaults, rules, self.fused, self.target))
