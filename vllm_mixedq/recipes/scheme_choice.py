"""A shard's weight scheme, activation scheme and kernel, from its settings and how it is stored."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_mixedq.checkpoints.checkpoint import Checkpoint
from vllm_mixedq.checkpoints.layers import Layer, Shard
from vllm_mixedq.checkpoints.roles import LayerKind
from vllm_mixedq.checkpoints.storage import Storage
from vllm_mixedq.errors import RecipeError
from vllm_mixedq.recipes.recipe import INPUT_16_BIT, InputChoice, Settings
from vllm_mixedq.schemes import fallback, names, schema
from vllm_mixedq.schemes.fallback import Fallback, FallbackKind
from vllm_mixedq.schemes.kernel_support import UNQUANTIZED, Machine, choose_kernel
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import ActivationScheme, Preset, Rounding, WeightScheme
from vllm_mixedq.schemes.vllm_kernels import GemmSpec, stock_choice

_HADAMARD_DROPPED = Fallback(FallbackKind.HADAMARD, "hadamard", "the layer is served as stored; name a weight")


@dataclass(frozen=True, kw_only=True)
class ShardSchemes:
    """The fields of a `ShardPlan` that follow from its storage and settings, whatever its name."""

    weight: WeightScheme | None
    input: ActivationScheme | None = None
    kernel: str = UNQUANTIZED
    pinned_kernel: str | None = None
    rounding: Rounding = "rtn"
    is_gptq: bool = False
    hadamard_block: int = 1
    fallbacks: tuple[Fallback, ...] = ()
    gemm: GemmSpec | None = None


class _LayerTraits(NamedTuple):
    """All of a layer that its shards' schemes and kernel can depend on."""

    cols: int | None
    local_cols: int | None
    is_grouped: bool
    is_looked_up: bool
    is_fused: bool
    expert_rows: int | None

    def gemm(self, weight: WeightScheme, input: ActivationScheme | None) -> GemmSpec:
        return GemmSpec(
            weight,
            input,
            cols=self.local_cols,
            is_grouped=self.is_grouped,
            is_looked_up=self.is_looked_up,
            is_fused=self.is_fused,
            expert_rows=self.expert_rows,
        )


class SchemeChooser:
    """Follows the fallback chains for one checkpoint on one machine."""

    def __init__(self, checkpoint: Checkpoint, machine: Machine, *, for_export: bool) -> None:
        self._checkpoint = checkpoint
        self._machine = machine
        self._for_export = for_export
        # A model has thousands of layers, and few distinct answers.
        self._cached_choice = functools.cache(self._choose)

    def choose(self, layer: Layer, shard: Shard, storage: Storage | None, settings: Settings) -> ShardSchemes:
        """Return what the shard runs as, or raise a `RecipeError` that does not name it."""
        traits = _LayerTraits(
            cols=layer.cols,
            local_cols=layer.local_cols,
            is_grouped=layer.is_experts,
            is_looked_up=layer.kind is LayerKind.EMBEDDING,
            is_fused=len(layer.shards) > 1 and not layer.is_experts,
            expert_rows=(shard.local_rows or shard.rows) if layer.is_experts else None,
        )
        has_wide_scales = bool(storage and storage.weight.wide_scales)
        return self._cached_choice(storage, has_wide_scales, settings, traits)

    def _choose(
        self, storage: Storage | None, has_wide_scales: bool, settings: Settings, traits: _LayerTraits
    ) -> ShardSchemes:
        """Return a shard's schemes. `has_wide_scales` only keys the cache: schemes that differ in it are equal."""
        stored = storage.weight if storage else None
        if traits.is_looked_up:
            settings = replace(settings, input=INPUT_16_BIT)
        weight, preset, weight_steps = self._choose_weight(stored, settings, traits)
        if weight is None:
            return ShardSchemes(weight=None, fallbacks=tuple(weight_steps))
        as_stored = storage if weight == stored else None
        asked = InputChoice((preset.input,), is_written_chain=False) if preset else settings.input
        chain = list(asked.chain) if asked else [_own_input(weight, as_stored)]
        will_be_calibrated = self._for_export and asked is not None
        if not will_be_calibrated:
            _require_input_scales(chain, storage, weight, preset)
        if asked is None:
            chain = list(dict.fromkeys([*chain, None]))  # as in stock vLLM: the scheme's own input, or 16 bits
        elif not asked.is_written_chain:
            chain = fallback.built_in_chain(weight, chain[0], self._machine.target)
        input, input_steps = fallback.choose_input(weight, chain, self._machine.target)
        reader = self._checkpoint.reader
        source = reader.method if as_stored and reader else None
        gemm = traits.gemm(weight, input)._replace(source=source, allows_16_bit_input=asked is None)
        pinned_kernel = None if self._for_export else settings.kernel
        kernel, kernel_steps = choose_kernel(gemm, self._machine, pinned_kernel)
        return ShardSchemes(
            weight=weight,
            input=input,
            kernel=kernel,
            pinned_kernel=pinned_kernel,
            rounding=settings.rounding,
            is_gptq=settings.is_gptq and as_stored is None,
            hadamard_block=_hadamard_block(gemm, as_stored, traits),
            fallbacks=(*weight_steps, *input_steps, *kernel_steps),
            gemm=gemm,
        )

    def _choose_weight(
        self, stored: WeightScheme | None, settings: Settings, traits: _LayerTraits
    ) -> tuple[WeightScheme | None, Preset | None, list[Fallback]]:
        """Return the weight, the preset that sets its activations if one does, and the fallbacks taken."""
        chain = settings.weight
        if chain is None and not self._checkpoint.is_quantized and stored is None:
            chain = (self._default_weight(traits),)
        if not isinstance(chain, tuple):
            is_dropped = settings.hadamard and stored and not stored.hadamard
            return stored, None, [_HADAMARD_DROPPED] if is_dropped else []
        if settings.input is not None:  # it overrides a preset's activations
            chain = settings.weight_schemes or chain
        chosen, steps = fallback.choose_weight(chain, self._machine.target)
        weight, preset = (chosen.weight, chosen) if isinstance(chosen, Preset) else (chosen, None)
        if weight is not None and settings.hadamard:
            weight = replace(weight, hadamard=True)
        return stored if weight == stored else weight, preset, steps

    def _default_weight(self, traits: _LayerTraits) -> WeightScheme:
        """Return block FP8, with power-of-two scales where stock vLLM would round to them for DeepGEMM."""
        if self._for_export:  # compressed-tensors has no such scales for block FP8
            return schema.FP8_BLOCK
        choice = stock_choice(traits.gemm(schema.FP8_BLOCK, schema.FP8_G128), self._machine.target)
        needs_ue8m0 = self._machine.has_stock_kernels and choice is not None and choice.why_declined is not None
        return schema.FP8_BLOCK_UE8M0 if needs_ue8m0 else schema.FP8_BLOCK


def _own_input(weight: WeightScheme, as_stored: Storage | None) -> ActivationScheme | None:
    """Return what `activations: auto` means: the checkpoint's for a weight that is as stored, or else the weight's."""
    if as_stored is None:
        return names.automatic_input(weight)
    if as_stored.input_refusal:
        raise RecipeError(
            f"the checkpoint's own input scheme is not supported: {as_stored.input_refusal}. "
            "Set `input` in a recipe, such as `input: int8_token`."
        )
    return as_stored.input


def _require_input_scales(
    chain: list[ActivationScheme | None], storage: Storage | None, weight: WeightScheme, preset: Preset | None
) -> None:
    """Refuse static activations whose scales the checkpoint does not store."""
    for input in chain:
        is_stored = storage and storage.input == input and not storage.input_refusal and not weight.hadamard
        if input is not None and input.static and not is_stored:
            subject = f"the preset {preset.name}" if preset else name_of(input)
            remedy = "`weight: FP8_DYNAMIC`" if preset else "`input: auto`"
            raise RecipeError(
                f"{subject} needs calibrated input scales, and the checkpoint has none for this "
                f"weight. Use {remedy}, or calibrate them with `mixedq quantize`."
            )


def _hadamard_block(gemm: GemmSpec, as_stored: Storage | None, traits: _LayerTraits) -> int:
    block = as_stored.hadamard_block if as_stored else schema.hadamard_block(gemm.weight, gemm.input, traits.cols or 32)
    if traits.local_cols and traits.local_cols % block:
        raise RecipeError(
            f"tensor parallelism leaves {traits.local_cols} columns a rank, which cuts the Hadamard block "
            f"of {block}. Use a smaller TP size, or remove `hadamard`."
        )
    return block
