"""Full `explain`: vLLM builds its own model on the meta device, and our real methods plan each layer."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.config import replace, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_mixedq.engine.build import ModelBuild
from vllm_mixedq.engine.config import NAME
from vllm_mixedq.engine.geometry import geometry_of
from vllm_mixedq.engine.kernel_choice import local_target, local_torch_device
from vllm_mixedq.engine.misnamed import plan_by_place
from vllm_mixedq.engine.report import CardReport, Explanation, LayerReport
from vllm_mixedq.engine.single_rank import single_rank
from vllm_mixedq.errors import MixedqError, UnsupportedError, printable, quoted
from vllm_mixedq.kernels.race.selection import cached_choice
from vllm_mixedq.kernels.race.table import TimingTable
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.targets import COMMON_CARDS

_USABLE_SHARE = 0.9
_HALF_BYTES = 2


class _MetaArgs(EngineArgs):
    def create_load_config(self) -> Any:
        return replace(super().create_load_config(), device="meta")


def plan_model(model: str, resolver: Resolver, tp: int, trust_remote_code: bool) -> tuple[torch.nn.Module, ModelBuild]:
    build = ModelBuild(resolver, torch.device("meta"), tp_size=tp)
    try:
        return _build_on_meta(model, build, trust_remote_code), build
    except MixedqError:
        raise
    except Exception as failure:  # a config that vLLM or Transformers dislikes can raise anything
        raise _cannot_build(model, failure) from failure


def explain_model(model: str, resolver: Resolver, tp: int, trust_remote_code: bool) -> Explanation:
    module, build = plan_model(model, resolver, tp, trust_remote_code)
    layers, other_bytes = _weigh(module, build, tp)
    if build.machine.target == local_target():
        layers = _with_cached_races(layers, build)
    total = other_bytes + sum(layer.bytes or 0 for layer in layers)
    per_token = _kv_bytes_per_token(module, tp)
    cards = []
    for card, gibibytes in COMMON_CARDS.get(build.machine.target.sm, {}).items():
        left = int(gibibytes * 2**30 * _USABLE_SHARE) - total
        cards.append(CardReport(card, left, max(0, left) // per_token if per_token else None))
    unused = resolver.usage.unused()
    return Explanation(
        target=build.machine.target.name,
        tp=tp,
        total_bytes=total,
        other_bytes=other_bytes,
        layers=layers,
        unused_rules=[entry.rule.text for entry in unused],
        warnings=[*map(str, unused), *build.notes, *resolver.widening_warnings()],
        cards=cards,
    )


def _build_on_meta(model: str, build: ModelBuild, trust_remote_code: bool) -> torch.nn.Module:
    arguments = _MetaArgs(
        model=model,
        quantization=NAME,
        trust_remote_code=trust_remote_code,
        skip_tokenizer_init=True,
        enforce_eager=True,
    )
    config = arguments.create_engine_config()
    # A checkpoint can ask for an FP8 cache, which has no bearing on the weights and which this machine may lack.
    config.cache_config.cache_dtype = "auto"
    config.quant_config.build = build
    default_dtype = set_default_torch_dtype(config.model_config.dtype)
    with (
        set_current_vllm_config(config),
        single_rank(config),
        _own_rotary_cache(),
        default_dtype,
        torch.device("meta"),
        _ReadableConstants(),
    ):
        module = initialize_model(config)
        plan_by_place(build, module)
        return module


class _ReadableConstants(TorchFunctionMode):
    """Some models read floats that they have just computed, such as ALiBi's slopes. No shape depends on those."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.item) and arguments[0].is_meta and arguments[0].is_floating_point():
            return function(torch.zeros_like(arguments[0], device="cpu"))
        return function(*arguments, **keywords or {})


def _cannot_build(model: str, failure: Exception) -> UnsupportedError:
    text = str(failure.errors()[0]["msg"]) if hasattr(failure, "errors") else str(failure)
    if "trust_remote_code" in text:
        return UnsupportedError(
            f"{quoted(model)} needs its own code to be run. If you trust it, pass --trust-remote-code."
        )
    words = text.removeprefix("Value error, ").partition(" Supported architectures")[0].split()
    cause = printable(" ".join(words)[:300].rstrip(".")) or type(failure).__name__
    return UnsupportedError(f"vLLM cannot build {quoted(model)}: {cause}. To resolve names alone, use --layer.")


@contextlib.contextmanager
def _own_rotary_cache() -> Iterator[None]:
    """vLLM shares rotary tables between models. An engine started later must not be handed ours, which are empty."""
    cache = rotary_embedding._ROPE_DICT
    before = dict(cache)
    try:
        yield
    finally:
        cache.clear()
        cache.update(before)


def _with_cached_races(layers: list[LayerReport], build: ModelBuild) -> list[LayerReport]:
    """Put what this machine has measured in place of what was expected."""
    table, found = TimingTable(local_torch_device()), {}
    for method in build.methods:
        for plan, part, case, pinned in method.expected_cases():
            found[plan.layer.name, plan.layer.names_on_disk(part.shard)[0]] = case, pinned
    known = {}
    for key in set(found.values()):
        choice = cached_choice(key[0], build.kernels.candidates(*key), table.rows(key[0]))
        known[key] = choice, table.best_time(key[0], 1)
    updated = []
    for layer in layers:
        choice, time = known.get(found.get((layer.name, layer.shards[0])), (None, None))  # type: ignore[arg-type]
        updated.append(
            dataclasses.replace(layer, kernel=str(choice or layer.kernel), decode_time=str(time) if time else None)
        )
    return updated


def _weigh(model: torch.nn.Module, build: ModelBuild, tp: int) -> tuple[list[LayerReport], int]:
    """Return the planned layers, and the bytes of every other parameter on one rank."""
    layers, other_bytes = [], 0
    seen: set[int] = set()
    for module in model.modules():
        own = {name: p for name, p in module.named_parameters(recurse=False) if id(p) not in seen}
        seen.update(map(id, own.values()))
        has_own_weight = any(name.endswith("weight") for name in own)
        for plan in getattr(getattr(module, "quant_method", None), "plans", ()):
            is_tied = plan.layer.name in build.tied or (plan.is_untouched_16_bit and not has_own_weight)
            for part in plan.parts():
                layers.append(LayerReport.of(plan, part, plan.layer.name, 0 if is_tied else plan.bytes_of(part)))
            own = {name: parameter for name, parameter in own.items() if name.endswith("bias")}
        other_bytes += sum(int(p.nbytes * _share(module, name, tp)) for name, p in own.items())
    return layers, other_bytes


def _share(module: Any, parameter_name: str, tp: int) -> float:
    """Return the part of a 16-bit parameter that one rank holds."""
    if isinstance(module, RoutedExperts):
        return 1 / tp if parameter_name.startswith("w13") or parameter_name == "w2_weight" else 1.0
    if not isinstance(module, LinearBase | VocabParallelEmbedding):
        return 1.0
    geometry = geometry_of(module, tp)
    rows = (sum(map(len, geometry.rows)) + geometry.padding_rows) / module.output_size
    return rows if parameter_name == "bias" else rows * len(geometry.cols) / geometry.cols.total


def _kv_bytes_per_token(model: torch.nn.Module, tp: int) -> int:
    """For a 16-bit cache, with sliding-window layers counted in full."""
    values = 0
    for module in model.modules():
        if isinstance(module, MLAAttention):
            values += module.head_size
        elif isinstance(module, Attention) and module.kv_sharing_target_layer_name is None:
            values += max(1, module.num_kv_heads // tp) * (module.head_size + module.head_size_v)
    return values * _HALF_BYTES
