"""A recipe, once it has been read and checked."""

from dataclasses import dataclass, field, replace
from typing import Literal

from vllm_mixedq.documents.cache_values import CacheChoice
from vllm_mixedq.documents.patterns import NameSet
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import ActivationScheme, Preset, Rounding, WeightScheme
from vllm_mixedq.schemes.targets import Target

FORMAT_VERSION = 1

WeightChain = tuple[WeightScheme | Preset | None, ...]
Fusing = Literal["promote", "split", "error"]
Autotune = Literal["time", "check"]


@dataclass(frozen=True)
class InputChoice:
    """The activations that a recipe asks for: one scheme, which falls back along the built-in chain, or a list."""

    chain: tuple[ActivationScheme | None, ...]
    is_written_chain: bool


INPUT_16_BIT = InputChoice((None,), is_written_chain=False)


@dataclass(frozen=True)
class Settings:
    """What the defaults ask for, or a rule merged over them.

    With no `weight`, a 16-bit checkpoint gets `fp8_block` and a quantized one stays as stored.
    No `input` is `auto`, which is a preset's own activations, and no `kernel` leaves the choice open.
    """

    weight: WeightChain | Literal["stored"] | None = None
    input: InputChoice | None = None
    kernel: str | None = None
    hadamard: bool = False
    rounding: Rounding = "rtn"
    is_gptq: bool = False
    """`mixedq quantize` runs GPTQ. Whatever has no calibration data falls back on `rounding`."""

    @property
    def rounding_name(self) -> str:
        """The rounding as a recipe spells it."""
        return "gptq" if self.is_gptq else self.rounding

    @property
    def weight_schemes(self) -> tuple[WeightScheme | None, ...]:
        """The weights that `weight` names, with each preset's in its place."""
        chain = self.weight if isinstance(self.weight, tuple) else ()
        return tuple(entry.weight if isinstance(entry, Preset) else entry for entry in chain)

    @property
    def first_input(self) -> ActivationScheme | None:
        """The activations that are asked for first, by `input` or by a preset. None is 16 bits, or `auto`."""
        if self.input is not None:
            return self.input.chain[0]
        first = self.weight[0] if isinstance(self.weight, tuple) else None
        return first.input if isinstance(first, Preset) else None

    @property
    def leaves_as_stored(self) -> bool:
        """True if they ask nothing of a layer that is already quantized."""
        return not (isinstance(self.weight, tuple) or self.input or self.kernel or self.hadamard)

    def with_16_bit_input(self) -> "Settings":
        """Return these settings with 16-bit activations in place of `auto`, except where a preset names its own."""
        if self.input is not None:
            return self
        if not isinstance(self.weight, tuple):
            return replace(self, input=INPUT_16_BIT)
        chain = (entry if isinstance(entry, Preset) else Preset(name_of(entry), entry, None) for entry in self.weight)
        return replace(self, weight=tuple(chain))


@dataclass(frozen=True)
class Rule:
    """A `+:` rule, or with no settings a `-:` rule or an ignore entry. `text` is as the user wrote it."""

    text: str
    where: str
    settings: Settings | None


@dataclass(frozen=True)
class Recipe:
    """A checked recipe: its defaults, its rules in order, and its settings for the whole model."""

    source: str = "the default recipe"
    defaults: Settings = Settings()
    rules: tuple[Rule, ...] = ()
    matcher: NameSet = field(default_factory=NameSet, repr=False, compare=False)
    """Finds the positions in `rules` of those that match a name."""
    fused: Fusing = "promote"
    strict: bool = False
    target: Target | None = None
    autotune: Autotune = "time"
    """`check` takes each layer's first kernel that is right, and times none."""
    kv_cache: CacheChoice = field(default_factory=CacheChoice)

    @property
    def leaves_as_stored(self) -> bool:
        """True if it asks nothing of the weights and activations of a quantized checkpoint."""
        return all(one is None or one.leaves_as_stored for one in (self.defaults, *(r.settings for r in self.rules)))

    def fingerprint(self) -> str:
        """Return text that differs whenever two recipes could build different models."""
        rules = [(rule.text, rule.settings) for rule in self.rules]
        cache = (self.kv_cache,) if self.kv_cache else ()
        return repr((self.defaults, rules, self.fused, self.target, self.autotune, *cache))
