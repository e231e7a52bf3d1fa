"""Say what every layer will do, with no GPU and no weights. Explaining named layers imports no torch."""

import json
import os
from collections.abc import Sequence

from vllm_mixedq.checkpoints.experts import UsualExperts
from vllm_mixedq.checkpoints.layers import usual_layer
from vllm_mixedq.checkpoints.model_files import open_checkpoint
from vllm_mixedq.engine.tools.machines import machine_of
from vllm_mixedq.engine.tools.report import Explanation, LayerReport
from vllm_mixedq.engine.tools.speed import with_speeds, workload_from_headers
from vllm_mixedq.errors import MixedqError, did_you_mean, printable
from vllm_mixedq.recipes.costs import CostModel
from vllm_mixedq.recipes.parsing import RecipeSource, load_recipe, open_document
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.deployment import read_deployment, read_target
from vllm_mixedq.utils.spellings import tp_size

MAX_NAME_LENGTH = 1000
_MAX_SUGGESTIONS = 5
_MAX_CACHED_PLANS = 64


def explain(
    model: str | os.PathLike[str],
    recipe: RecipeSource = None,
    *,
    target: str | None = None,
    gpu: str | None = None,
    context: int | None = None,
    max_model_len: int | None = None,
    users: int | None = None,
    expert_parallel: bool = False,
    gpu_memory_utilization: float | None = None,
    overhead: int | str | None = None,
    tensor_parallel_size: int | None = None,
    tp: int | None = None,
    layers: Sequence[str] = (),
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Explanation:
    """Resolve a hub id or a folder as the engine would on `target`: by default the recipe's, or this machine.

    With `layers`, only those checkpoint names are resolved, and no model is built. `tp` is short for
    `tensor_parallel_size`, which is 1 by default. `revision` is a hub model's branch, tag or commit.

    `gpu` is a card such as "rtx4090", or a target and its memory such as "sm89:24GiB". With `context` tokens for each
    of `users`, the result's `deployment` says whether the recipe fits. Alone, it is the same as `target`.
    """
    tp = tp_size(tensor_parallel_size=tensor_parallel_size, tp=tp)
    if tp < 1:
        raise MixedqError(f"the TP size is {tp}, and must be at least 1.")
    named = read_target(gpu=gpu, target=target)
    has_context = context is not None or max_model_len is not None
    deployment = read_deployment(
        gpu=gpu,
        context=context,
        max_model_len=max_model_len,
        users=users,
        tp=tp,
        # With no deployment, it still decides the weights on a rank.
        expert_parallel=expert_parallel and has_context,
        gpu_memory_utilization=gpu_memory_utilization,
        overhead=overhead,
    )
    if layers and (deployment or expert_parallel):
        raise MixedqError("--layer builds no model, so it takes neither --context nor --expert-parallel. Drop one.")
    loaded = load_recipe(recipe)
    model = os.path.expanduser(model)
    checkpoint = open_checkpoint(model, fetch_headers=not layers, revision=revision)
    resolver = Resolver(loaded, checkpoint, machine_of(named or loaded.target))
    if layers:
        return _explain_named(resolver, [layers] if isinstance(layers, str) else layers, tp)
    from vllm_mixedq.engine.tools.explain_model import explain_model
    from vllm_mixedq.engine.tools.meta_model import MetaModel

    meta = MetaModel(
        model,
        resolver,
        tp=tp,
        is_expert_parallel=expert_parallel,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    return explain_model(meta, deployment, _as_argument(recipe) if deployment else None)


def _as_argument(recipe: RecipeSource) -> str | None:
    """Return a recipe as `--hf-overrides.mixedq` takes it."""
    if recipe is None:
        return None
    if isinstance(recipe, os.PathLike) or (isinstance(recipe, str) and "\n" not in recipe):
        return os.fspath(recipe)
    return json.dumps(open_document(recipe, "the inline recipe").data, default=dict)


def _explain_named(resolver: Resolver, names: Sequence[str], tp: int) -> Explanation:
    tensors = resolver.checkpoint.tensors
    reports, workloads, warnings, experts = [], [], list[str](), UsualExperts(tensors)
    resolved: dict[str, tuple[LayerPlan, list[tuple[ShardPlan, ...]]]] = {}
    for written in names:
        name = written.strip().removesuffix(".weight")
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            raise MixedqError(
                f"a layer's name has 1 to {MAX_NAME_LENGTH} characters, as model.layers.0.mlp.down_proj does."
            )
        layer = experts.layer_of(name) or usual_layer(name, tensors)
        # Neighbouring names often share a layer, and one of experts has hundreds of shards.
        if layer.name not in resolved or resolved[layer.name][0].layer is not layer:
            if len(resolved) == _MAX_CACHED_PLANS:
                resolved.clear()
            plan = resolver.resolve(layer)
            resolved[layer.name] = plan, plan.parts()
        plan, parts = resolved[layer.name]
        named = [shard for shard in layer.shards if name in shard.names]
        for part in parts:
            if own := [shard for shard in part if name in shard.shard.names or not named]:
                reports.append(LayerReport.of(plan, part, name, None, described=own))
                workloads.append(workload_from_headers(layer, part, tensors, tp))
        asked = (named or layer.shards)[0]
        if tensors and not tensors.tensors_of(plan.layer.names_on_disk(asked)[0]):
            hint = printable(did_you_mean(name, tensors.modules)) if len(warnings) < _MAX_SUGGESTIONS else ""
            warnings.append(f"the checkpoint has no tensors under '{printable(name)}'.{hint}")
    explanation = Explanation(
        resolver.machine.target.name,
        tp,
        None,
        None,
        reports,
        warnings=warnings + resolver.warnings(),
    )
    return with_speeds(explanation, workloads, CostModel(resolver.machine, resolver.recipe.autotune))
