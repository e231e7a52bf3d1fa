"""Where one rank's memory goes in a deployment, from a model's config alone."""

import bisect
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from vllm.config import VllmConfig

from vllm_mixedq.checkpoints.kv_cache import layer_number
from vllm_mixedq.checkpoints.model_files import open_checkpoint
from vllm_mixedq.engine.methods.cache_choice import attention_traits
from vllm_mixedq.engine.tools.machines import machine_of
from vllm_mixedq.engine.tools.memory.cache import CacheModel
from vllm_mixedq.engine.tools.memory.fit import CacheOption, Fit
from vllm_mixedq.engine.tools.memory.overhead import Overhead
from vllm_mixedq.engine.tools.memory.weights import LEAST_BITS, Weights
from vllm_mixedq.engine.tools.meta_model import MetaModel
from vllm_mixedq.engine.tools.report import Capacity, MemoryPart
from vllm_mixedq.errors import MixedqError, RecipeError, quoted
from vllm_mixedq.recipes.parsing import RecipeSource, load_recipe
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.cards import CARDS
from vllm_mixedq.schemes.deployment import Deployment
from vllm_mixedq.schemes.kv_cache import CACHE_TYPES, NONE, cache_bits, cache_menus, why_not_mixed
from vllm_mixedq.schemes.targets import CPU, gpu
from vllm_mixedq.utils.sizes import GIB, MIB, size_text

CacheTypes = Mapping[int, str]
"""The cache type of each decoder layer. A layer that is left out has 16 bits."""

_MAX_SUGGESTED_RANKS = 16
_CONTEXT_STEP = 256
_LEAST_GROWTH = 1.1
_FIRST_SM_WITH_FP8 = 89
# GB10 is a whole computer, and no card to move to.
_SM_WITH_SHARED_MEMORY = 121
# Past this, more bits in the weights gain less than they do in the cache.
_AMPLE_BITS = 8


class MemoryModel:
    """The memory of the fullest rank. `recipe` is the one that a plan starts from, whose rules lock their layers."""

    def __init__(
        self,
        model: str | os.PathLike[str] | MetaModel,
        deployment: Deployment,
        recipe: RecipeSource | Recipe = None,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        """`model` is a hub id or a folder, or a model that is already built for the deployment's ranks."""
        if not isinstance(model, MetaModel):
            name = os.path.expanduser(model)
            checkpoint = open_checkpoint(name, fetch_headers=True, revision=revision)
            resolver = Resolver(_loaded(recipe), checkpoint, machine_of(deployment.target))
            model = MetaModel(
                name,
                resolver,
                tp=deployment.tp,
                is_expert_parallel=deployment.expert_parallel,
                revision=revision,
                trust_remote_code=trust_remote_code,
            )
        _check_context(model.config, deployment.context)
        self.deployment, self._meta = deployment, model
        self.weights = Weights(model.module, model.build)
        self._overhead = Overhead(model.config, self.weights)
        self._cache = CacheModel(model.config, deployment)
        self.cache_layers = self._cache.layers
        """The decoder layers that own a cache whose type can be chosen."""
        traits = attention_traits(model.config.model_config, model.resolver.checkpoint)
        self.traits = traits._replace(lacks_cache_hook=self._cache.lacks_hook)

    def moved_to(self, deployment: Deployment) -> "MemoryModel":
        """Return the model of the same weights on another card, or for other users or another context."""
        other = object.__new__(MemoryModel)
        vars(other).update(vars(self), deployment=deployment, _cache=CacheModel(self._meta.config, deployment))
        return other

    @property
    def room(self) -> int:
        """The bytes for the weights and the cache together."""
        return self.deployment.memory_bytes - sum(part.bytes for part in self._other_parts())

    def cache_types(self, warn: Callable[[str], object] = lambda text: None) -> dict[int, str]:
        """Return the types that the recipe, or else the checkpoint, gives the layers.

        Where the target cannot run them, a recipe is refused, and a checkpoint's give way with a warning.
        """
        resolver, target = self._meta.resolver, self.deployment.target
        by_layer = resolver.cache_types(self._num_layers, self.cache_layers)
        types = {layer: by_layer[layer] for layer in self.cache_layers}
        if (reason := why_not_mixed(types.values(), target, self.traits)) is None:
            return types
        if asked := resolver.recipe.kv_cache:
            menus = ", or ".join(f"({', '.join(menu)})" for menu in cache_menus(target, self.traits))
            raise RecipeError(f"{asked.where}: {reason}. The layers can take their types from {menus}.")
        for_all = resolver.checkpoint.cache.for_all
        name = NONE if why_not_mixed([for_all], target, self.traits) else for_all
        warn(f"the sizes are for `kv_cache: {name}`, and not for the checkpoint's own setting, since {reason}.")
        return dict.fromkeys(self.cache_layers, name)

    def cache_bytes(self, types: CacheTypes) -> int:
        """Return the least size of the cache at which vLLM counts room for every user at the whole context."""
        return self._cache.least_bytes(types)

    def layer_bytes(self, layer_idx: int, type: str) -> int:
        """Return one of `cache_layers`' share of `cache_bytes`, with no padding."""
        return self._cache.layer_bytes(layer_idx, type)

    def capacity(self, types: CacheTypes, cache_bytes: int) -> Capacity:
        """Return the users at the deployment's context, and the tokens, that a cache of this size holds."""
        return self._cache.capacity(types, cache_bytes)

    def rank_share(self, name: str) -> float:
        """Return the part of a checkpoint module's weight that the fullest rank holds.

        Under expert parallelism it is the mean over a layer's experts. An MTP layer is not loaded, and has none.
        What the model has no layer for, such as a norm, is whole on each rank.
        """
        if (share := self.weights.share_of(name)) is not None:
            return share
        words = name.split(".")
        number = layer_number(name) or 0 if "layers" in words[:3] else 0
        return 0.0 if "mtp" in words or number >= self._num_layers else 1.0

    def weight_bytes(self, recipe: RecipeSource | Recipe) -> int:
        """Return the size of the weights under a recipe. It builds the model again."""
        meta = self._meta.rebuilt(recipe=_loaded(recipe))
        return Weights(meta.module, meta.build).total_bytes

    def breakdown(self, weight_bytes: int, types: CacheTypes) -> list[MemoryPart]:
        """Return the parts of a rank's memory, which add up to it. The last, `free`, is negative if it does not fit."""
        cache = self.cache_bytes(types)
        state = self._cache.pool(types).state_bytes_per_request * self.deployment.users
        parts = [MemoryPart("weights", weight_bytes), MemoryPart("KV cache", cache - state)]
        parts += [MemoryPart("recurrent state", state)] if state else []
        return [*parts, *self._other_parts(), MemoryPart("free", self.room - weight_bytes - cache)]

    def serve_line(self, model_name: str, recipe_path: str | None, types: CacheTypes) -> str:
        """Return the `vllm serve` command with every flag that these figures assume."""
        deployment, meta = self.deployment, self._meta
        words: list[object] = ["vllm", "serve", _not_a_flag(model_name)]
        words += ["--revision", meta.revision] if meta.revision else []
        words += ["--trust-remote-code"] if meta.trust_remote_code else []
        words += ["--quantization", "mixedq"]
        words += ["--hf-overrides.mixedq", _not_a_flag(recipe_path)] if recipe_path else []
        used = set(self._cache.types_in_order(types))
        if used == {NONE} and meta.resolver.checkpoint.cache.for_all != NONE:
            used = {str(meta.config.model_config.dtype).removeprefix("torch.")}
        words += ["--kv-cache-dtype", *used] if len(used) == 1 and NONE not in used else []
        words += ["--max-model-len", deployment.context, "--max-num-seqs", deployment.users]
        words += ["--max-num-batched-tokens", self._cache.batched_tokens]
        words += ["--tensor-parallel-size", deployment.tp] if deployment.tp > 1 else []
        words += ["--enable-expert-parallel"] if deployment.expert_parallel else []
        if deployment.target != CPU:
            # vLLM measures what the model leaves of this, and gives all of it to the cache.
            words += ["--gpu-memory-utilization", f"{deployment.utilization:g}"]
        elif size := self.cache_bytes(types):
            words += ["--kv-cache-memory-bytes", size]
        return shlex.join(map(str, words))

    def fit(self) -> Fit:
        """Say whether some plan fits, and at about how many bits with each cache type."""
        least, options, ranked = self.weights.bytes_at(LEAST_BITS), [], []
        for name, types in self._cache_choices().items():
            size = self.cache_bytes(types)
            bits = self.weights.bits_within(max(least, self.room - size))
            room = self.capacity(types, self.room - least)
            options.append(CacheOption(name, size, least + size <= self.room, round(bits, 2), room.users, room.tokens))
            widths = [cache_bits(one, self.traits.head_sizes[0]) for one in types.values()] or [16]
            width = sum(widths) / len(widths)
            # The likely plan keeps the narrower of the two as wide as it can.
            ampleness = min(bits, width, _AMPLE_BITS), min(bits, _AMPLE_BITS), width
            ranked.append(((1, *ampleness) if options[-1].fits else (0, -size), options[-1], types))
        _, best, types = max(ranked, key=lambda entry: entry[0])
        weight_bytes = max(least, min(self.room - best.kv_cache_bytes, self.weights.bytes_at(16)))
        return Fit(
            deployment=str(self.deployment),
            fits=best.fits,
            bits=best.bits,
            weight_bytes=weight_bytes,
            kv_cache=best.kv_cache,
            kv_cache_bytes=best.kv_cache_bytes,
            room_bytes=self.room,
            options=options,
            memory=self.breakdown(weight_bytes, types),
            nearest=[] if best.fits else self.nearest(least),
        )

    def nearest(self, least_weight_bytes: int, types: CacheTypes | None = None) -> list[str]:
        """Return the flags of the nearest deployments that hold these weights, each with one thing changed.

        The cache has these types, or else the smallest that a plan could give it.
        """
        asked = self.deployment

        def fits(deployment: Deployment) -> bool:
            return self.moved_to(deployment)._holds(least_weight_bytes, types)

        fewer = _largest(range(1, asked.users), lambda users: fits(replace(asked, users=users)))
        contexts = range(_CONTEXT_STEP, asked.context, _CONTEXT_STEP)
        shorter = _largest(contexts, lambda context: fits(replace(asked, context=context)))
        found = [fewer and replace(asked, users=fewer), shorter and replace(asked, context=shorter)]
        if not fewer and not shorter and asked.users > 1:
            alone = _largest(contexts, lambda context: fits(replace(asked, users=1, context=context)))
            found.append(alone and replace(asked, users=1, context=alone))
        larger = next((one for one in self._larger_cards() if fits(one)), None)
        found += [self._on_more_ranks(least_weight_bytes, types), larger]
        if asked.target == CPU or not any(found):
            found.append(self._with_enough_memory(least_weight_bytes, types))
        return [deployment.flags() for deployment in found if deployment]

    @property
    def _num_layers(self) -> int:
        return max(self._meta.config.model_config.get_total_num_hidden_layers(), 1 + max(self.cache_layers, default=0))

    def _other_parts(self) -> list[MemoryPart]:
        return self._overhead.parts(self.deployment, self._cache.batched_tokens)

    def _cache_choices(self) -> dict[str, dict[int, str]]:
        """Return, by name, each way to give one type to the layers whose type the recipe leaves open."""
        recipe, choices = self._meta.resolver.recipe, dict[str, dict[int, str]]()
        if recipe.kv_cache:
            self._meta.resolver.cache_types(self._num_layers, self.cache_layers)
        for name in CACHE_TYPES:
            types = {layer: recipe.kv_cache.type_of(layer) or name for layer in self.cache_layers}
            if why_not_mixed(types.values(), self.deployment.target, self.traits) is None:
                choices[_name_of(types)] = choices.get(_name_of(types), types)
        return choices or {_name_of(types := self.cache_types()): types}

    def _least_cache_bytes(self, types: CacheTypes | None) -> int:
        return min(map(self.cache_bytes, self._cache_choices().values() if types is None else [types]))

    def _holds(self, weight_bytes: int, types: CacheTypes | None) -> bool:
        if weight_bytes > self.room or (types and why_not_mixed(types.values(), self.deployment.target, self.traits)):
            return False
        try:
            return weight_bytes + self._least_cache_bytes(types) <= self.room
        except RecipeError:  # this card does not run the recipe's cache types
            return False

    def _on_more_ranks(self, weight_bytes: int, types: CacheTypes | None) -> Deployment | None:
        asked = self.deployment
        bits = self.weights.bits_within(weight_bytes)
        for tp in (2 * asked.tp, 4 * asked.tp, 8 * asked.tp, 16 * asked.tp) if asked.target != CPU else ():
            # Building takes seconds, so it is left out where even evenly divided weights would not fit.
            if tp > _MAX_SUGGESTED_RANKS or weight_bytes * asked.tp // tp > self.room:
                continue
            try:
                other = MemoryModel(self._meta.rebuilt(tp=tp), replace(asked, tp=tp))
                if other._holds(weight_bytes * other.weights.bytes_at(bits) // self.weights.bytes_at(bits), types):
                    return other.deployment
            except MixedqError:  # the model's layers do not divide
                break
        return None

    def _larger_cards(self) -> Iterator[Deployment]:
        """Yield the deployment on each larger common card that is not much older, the smallest first."""
        asked = self.deployment
        for card in sorted(CARDS, key=lambda card: card.gibibytes) if asked.target.sm else ():
            is_larger = card.gibibytes * GIB > asked.memory_bytes * _LEAST_GROWTH
            if is_larger and min(asked.target.sm, _FIRST_SM_WITH_FP8) <= card.sm != _SM_WITH_SHARED_MEMORY:
                yield replace(asked, card=card.name, target=gpu(card.sm), memory_bytes=int(card.gibibytes * GIB))

    def _with_enough_memory(self, weight_bytes: int, types: CacheTypes | None) -> Deployment:
        asked = self.deployment
        missing = weight_bytes + self._least_cache_bytes(types) - self.room
        size = asked.memory_bytes + missing / asked.utilization + MIB
        return replace(asked, card=f"{asked.target.name}:{size_text(size)}", memory_bytes=int(size))


def _loaded(recipe: RecipeSource | Recipe) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else load_recipe(recipe)


def _check_context(config: VllmConfig, context: int) -> None:
    model = config.model_config
    try:
        if context > model.max_model_len:
            # vLLM takes any length where the config gives none.
            model.get_and_verify_max_len(context)
    except ValueError:
        raise MixedqError(
            f"--context is {context}, and {quoted(model.model)} takes at most {model.max_model_len} tokens. "
            f"Use --context {model.max_model_len} or less."
        ) from None


def _not_a_flag(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _name_of(types: CacheTypes) -> str:
    return " and ".join(name for name in CACHE_TYPES if name in types.values()) or "its own type"


def _largest(values: range, fits: Callable[[int], bool]) -> int | None:
    """Return the largest value that fits, given that all smaller ones then do."""
    count = bisect.bisect_left(values, True, key=lambda value: not fits(value))
    return values[count - 1] if count else None
