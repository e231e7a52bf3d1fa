"""Full `explain`: vLLM builds its own model on the meta device, and our real methods plan each layer."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.dynamic_module_utils import resolve_trust_remote_code
from vllm.config import LoadConfig, replace, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_mixedq.engine.compat import private
from vllm_mixedq.engine.compat.single_rank import single_rank
from vllm_mixedq.engine.config import NAME, MixedqConfig
from vllm_mixedq.engine.kernels.selector import local_target, local_torch_device
from vllm_mixedq.engine.loading.geometry import geometry_of
from vllm_mixedq.engine.loading.parts import takes_bias
from vllm_mixedq.engine.methods.build import ModelBuild
from vllm_mixedq.engine.methods.built_model import review
from vllm_mixedq.engine.methods.handover import plans_of
from vllm_mixedq.engine.tools.kernel_forecast import with_forecast_kernels
from vllm_mixedq.engine.tools.report import CardReport, Explanation, LayerReport
from vllm_mixedq.engine.tools.speed import with_speeds
from vllm_mixedq.engine.tools.timings import TableTimes
from vllm_mixedq.errors import MixedqError, UnsupportedError, quoted
from vllm_mixedq.recipes.costs import CostModel, Measurements, Workload
from vllm_mixedq.recipes.handover import kernels_given_up
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.cards import cards_of
from vllm_mixedq.utils.formatting import cause_of

_USABLE_SHARE = 0.9
_HALF_BYTES = 2


class _MetaArgs(EngineArgs):
    def create_load_config(self) -> LoadConfig:
        return replace(super().create_load_config(), device="meta")


def plan_model(
    model: str, resolver: Resolver, tp: int, trust_remote_code: bool, revision: str | None = None
) -> tuple[torch.nn.Module, ModelBuild]:
    build = ModelBuild(resolver, torch.device("meta"), tp_size=tp)
    try:
        return _build_on_meta(model, build, trust_remote_code, revision), build
    except MixedqError:
        raise
    except Exception as failure:  # a config that vLLM or Transformers dislikes can raise anything
        raise _cannot_build(model, failure) from failure


def explain_model(
    model: str, resolver: Resolver, tp: int, trust_remote_code: bool, revision: str | None = None
) -> Explanation:
    module, build = plan_model(model, resolver, tp, trust_remote_code, revision)
    layers, other_bytes = _sizes(module, build, tp)
    layers = with_forecast_kernels(layers, build)
    total = other_bytes + sum(layer.bytes or 0 for layer in layers)
    per_token = _kv_bytes_per_token(module, tp)
    cards = []
    for card in cards_of(build.machine.target):
        left = int(card.gibibytes * 2**30 * _USABLE_SHARE) - total
        cards.append(CardReport(card.name, left, max(0, left) // per_token if per_token else None))
    unused = resolver.usage.unused()
    given_up = kernels_given_up(build.plans.values(), build.machine)
    explanation = Explanation(
        target=build.machine.target.name,
        tp=tp,
        total_bytes=total,
        other_bytes=other_bytes,
        layers=layers,
        unused_rules=[entry.rule.text for entry in unused],
        warnings=[*map(str, unused), *dict.fromkeys(build.notes), *resolver.warnings(), *given_up],
        cards=cards,
    )
    costs = CostModel(build.machine, resolver.recipe.autotune, measurements=_measurements(build))
    return with_speeds(explanation, list(_workloads(module)), costs)


def _build_on_meta(model: str, build: ModelBuild, trust_remote_code: bool, revision: str | None) -> torch.nn.Module:
    arguments = _MetaArgs(
        model=model,
        revision=revision,
        quantization=NAME,
        trust_remote_code=trust_remote_code,
        skip_tokenizer_init=True,
        enforce_eager=True,
    )
    config = arguments.create_engine_config()
    # A checkpoint can ask for an FP8 cache, which has no bearing on the weights and which this machine may lack.
    config.cache_config.cache_dtype = "auto"
    assert isinstance(config.quant_config, MixedqConfig) and isinstance(config.model_config.dtype, torch.dtype)
    config.quant_config.link(build)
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
        review(build, module)
        return module


class _ReadableConstants(TorchFunctionMode):
    """Reads meta floats as zeros. Some models read what they have just computed, such as ALiBi's slopes."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.item) and arguments[0].is_meta and arguments[0].is_floating_point():
            return function(torch.zeros_like(arguments[0], device="cpu"))
        return function(*arguments, **keywords or {})


def _cannot_build(model: str, failure: Exception) -> UnsupportedError:
    if hasattr(failure, "errors"):  # a ValidationError of pydantic's, which wraps what vLLM's configs raise
        first = failure.errors()[0]
        failure = first.get("ctx", {}).get("error") or ValueError(first["msg"])
    if _is_untrusted_code(failure):
        return UnsupportedError(
            f"{quoted(model)} needs its own code to be run. If you trust it, pass --trust-remote-code."
        )
    # vLLM follows an unknown architecture with the hundreds that it knows.
    cause = cause_of(failure, all_lines=True).partition(" Supported architectures")[0].rstrip(".")
    return UnsupportedError(f"vLLM cannot build {quoted(model)}: {cause}. To resolve names alone, use --layer.")


def _is_untrusted_code(failure: BaseException | None) -> bool:
    """Say whether the failure began in Transformers' check of `trust_remote_code`, which has no error of its own."""
    while failure is not None:
        frames = traceback.walk_tb(failure.__traceback__)
        if any(frame.f_code is resolve_trust_remote_code.__code__ for frame, _ in frames):
            return True
        failure = failure.__cause__
    return False


@contextlib.contextmanager
def _own_rotary_cache() -> Iterator[None]:
    """Restore vLLM's cache of rotary tables on exit, so that an engine started later is not handed our empty ones."""
    cache = private.rotary_embedding_cache()
    before = dict(cache)
    try:
        yield
    finally:
        cache.clear()
        cache.update(before)


def _sizes(model: torch.nn.Module, build: ModelBuild, tp: int) -> tuple[list[LayerReport], int]:
    """Return the planned layers, and the bytes of every other parameter on one rank."""
    layers, other_bytes = [], 0
    seen: set[int] = set()
    for module in model.modules():
        own = {name: p for name, p in module.named_parameters(recurse=False) if id(p) not in seen}
        seen.update(map(id, own.values()))
        has_own_weight = any(name.endswith("weight") for name in own)
        for plan in plans_of(module):
            is_tied = plan.layer.name in build.tied or (plan.is_untouched_16_bit and not has_own_weight)
            for part in plan.parts():
                layers.append(LayerReport.of(plan, part, plan.layer.name, 0 if is_tied else plan.bytes_of(part)))
            own = {name: parameter for name, parameter in own.items() if name.endswith("bias")}
        other_bytes += sum(int(p.nbytes * _share(module, name, tp)) for name, p in own.items())
    return layers, other_bytes


def _measurements(build: ModelBuild) -> Measurements | None:
    """Return the lookup in this machine's timing table, if this machine is the target."""
    config, target = build.kernels.config, build.machine.target
    if config is None or target != local_target():
        return None
    return TableTimes(local_torch_device(), target, config.model_config.dtype).measured


def _workloads(model: torch.nn.Module) -> Iterator[Workload | None]:
    """Yield the workload of each layer that `_sizes` returns."""
    for module in model.modules():
        moe = module.moe_config if isinstance(module, RoutedExperts) else None
        top_k, has_bias = (moe.experts_per_token, moe.has_bias) if moe else (0, takes_bias(module))
        for plan in plans_of(module):
            yield from (Workload.of(plan.layer, part, top_k=top_k, has_bias=has_bias) for part in plan.parts())


def _share(module: torch.nn.Module, parameter_name: str, tp: int) -> float:
    """Return the part of a 16-bit parameter that one rank holds."""
    if isinstance(module, RoutedExperts):
        return 1 / tp if parameter_name.startswith("w13") or parameter_name == "w2_weight" else 1.0
    if not isinstance(module, LinearBase | VocabParallelEmbedding):
        return 1.0
    geometry = geometry_of(module, tp)
    rows = (sum(map(len, geometry.rows)) + geometry.padding_rows) / module.output_size
    return rows if parameter_name == "bias" else rows * len(geometry.cols) / geometry.cols.total


def _kv_bytes_per_token(model: torch.nn.Module, tp: int) -> int:
    """Return one token's bytes in a 16-bit KV cache, with sliding-window layers counted in full."""
    values = 0
    for module in model.modules():
        if isinstance(module, MLAAttention):
            values += module.head_size
        elif isinstance(module, Attention) and module.kv_sharing_target_layer_name is None:
            values += max(1, module.num_kv_heads // tp) * (module.head_size + module.head_size_v)
    return values * _HALF_BYTES
