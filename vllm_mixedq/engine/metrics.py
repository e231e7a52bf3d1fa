"""The `mixedq:` gauges on `/metrics`: which recipe a server runs, at how many bits, and on which kernels.

The plans are in the workers, which may be on other machines and share no Prometheus registry with the API server.
So each API server asks them once, before it serves. With data parallelism, its first engine answers.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from prometheus_client import Gauge
from vllm.logger import init_logger

from vllm_mixedq.checkpoints.roles import protection_of
from vllm_mixedq.engine.compat import server_hook
from vllm_mixedq.recipes.plans import LayerPlan
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.schemes.schema import size_in_bytes
from vllm_mixedq.utils.formatting import cause_of

logger = init_logger("vllm.mixedq")

_GAUGES = {
    "recipe_info": ("Always 1. served_by is stock if stock vLLM serves the whole model, or else mixedq.", "served_by"),
    "bits_per_weight": ("Bits a weight, scales included, over the layers that a catch-all rule would take.",),
    "kernel_layers": ("Layers that run on each kernel. Each part of a split layer counts.", "kernel"),
    "fallback_layers": ("Layers that run as something other than the recipe asked.",),
}
_HASH_ATTRIBUTE = "mixedq_recipe_hash"

_plans: Mapping[str, LayerPlan] = {}


class LayerFacts(TypedDict):
    """What a worker reports of one layer, in types that vLLM sends between processes."""

    kernels: list[str]
    has_fallback: bool
    num_weights: int
    num_bytes: int | None
    """Of those weights, on all ranks together. None for a format that only stock vLLM reads."""


def install() -> None:
    """Prepare this process, whether it is an API server or a worker."""
    server_hook.add_worker_method(mixedq_layer_facts)
    server_hook.before_serving(publish)


def recipe_hash(recipe: Recipe) -> str:
    """Return 12 hex digits that stand for a recipe's settings and rules, whatever its file's name and comments."""
    return hashlib.sha256(recipe.fingerprint().encode()).hexdigest()[:12]


def label_with_recipe(quant_config: object, recipe: Recipe) -> None:
    """Mark the config that will serve this recipe, be it ours or stock's. Unmarked ones get no gauges."""
    vars(quant_config)[_HASH_ATTRIBUTE] = recipe_hash(recipe)


def watch(plans: Mapping[str, LayerPlan]) -> None:
    """Name the plans that this worker reports. They are read once the model has loaded."""
    global _plans
    _plans = plans


def mixedq_layer_facts(worker: object) -> dict[str, LayerFacts]:
    """Return the facts of this worker's layers, by name."""
    return {name: _facts_of(plan) for name, plan in _plans.items()}


def _facts_of(plan: LayerPlan) -> LayerFacts:
    cols = plan.layer.cols or 0
    is_protected = protection_of(*plan.layer.shards[0].names, kind=plan.layer.kind) is not None
    counted = () if is_protected else plan.shards
    sizes = [size_in_bytes(one.weight, one.shard.rows or 0, cols) for one in counted]
    return LayerFacts(
        kernels=[part[0].kernel for part in plan.parts()],
        has_fallback=any(one.fallbacks for one in plan.shards),
        num_weights=sum(one.shard.rows or 0 for one in counted) * cols,
        num_bytes=None if any(one.stock_only for one in counted) else sum(sizes),
    )


async def publish(engine_client: Any) -> None:
    """Set this API server's gauges. A failure costs only the gauges, and is logged."""
    config = engine_client.vllm_config
    digest = getattr(config.quant_config, _HASH_ATTRIBUTE, None)
    if digest is None:
        return
    labels = {"model_name": config.model_config.served_model_name, "recipe_hash": digest}
    is_ours = config.model_config.quantization == "mixedq"
    try:
        _gauge("recipe_info").labels(**labels, served_by="mixedq" if is_ours else "stock").set(1)
        # Of a model that stock serves whole, we have planned no layer.
        if is_ours:
            _set_layer_gauges(await engine_client.collective_rpc(mixedq_layer_facts.__name__), labels)
    except Exception as failure:
        logger.warning("/metrics will lack mixedq's gauges: %s.", cause_of(failure))


def _set_layer_gauges(workers: Sequence[Mapping[str, LayerFacts]], labels: Mapping[str, str]) -> None:
    # Tensor-parallel ranks report the same layers, and pipeline stages different ones.
    layers = {name: facts for worker in reversed(workers) for name, facts in worker.items()}.values()
    for kernel, count in Counter(kernel for layer in layers for kernel in layer["kernels"]).items():
        _gauge("kernel_layers").labels(**labels, kernel=kernel).set(count)
    _gauge("fallback_layers").labels(**labels).set(sum(layer["has_fallback"] for layer in layers))
    num_weights = sum(layer["num_weights"] for layer in layers)
    if num_weights and all(layer["num_bytes"] is not None for layer in layers):
        num_bytes = sum(layer["num_bytes"] or 0 for layer in layers)
        _gauge("bits_per_weight").labels(**labels).set(8 * num_bytes / num_weights)


@functools.cache
def _gauge(name: str) -> Gauge:
    """Return a gauge, registered on first use. Several API servers set the same values, which must not add up."""
    documentation, *labels = _GAUGES[name]
    return Gauge(
        f"mixedq:{name}", documentation, ["model_name", "recipe_hash", *labels], multiprocess_mode="mostrecent"
    )
