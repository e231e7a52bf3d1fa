"""Full `explain`: the report of a model that vLLM has built on the meta device."""

import dataclasses

from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_mixedq.documents.cache_values import cache_setting
from vllm_mixedq.engine.kernels.selector import local_target, local_torch_device
from vllm_mixedq.engine.loading.parts import takes_bias
from vllm_mixedq.engine.methods.build import ModelBuild
from vllm_mixedq.engine.tools.kernel_forecast import with_forecast_kernels
from vllm_mixedq.engine.tools.memory import MemoryModel
from vllm_mixedq.engine.tools.memory.weights import Part
from vllm_mixedq.engine.tools.meta_model import MetaModel
from vllm_mixedq.engine.tools.report import CardReport, DeploymentReport, Explanation, LayerReport
from vllm_mixedq.engine.tools.speed import with_speeds
from vllm_mixedq.engine.tools.timings import TableTimes
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.recipes.costs import CostModel, Measurements, Workload
from vllm_mixedq.recipes.handover import kernels_given_up
from vllm_mixedq.schemes.cards import cards_of
from vllm_mixedq.schemes.deployment import Deployment
from vllm_mixedq.utils.sizes import GIB

# vLLM's default for --max-num-seqs on most cards.
_USERS_WITH_NO_FLAGS = 256


def explain_model(meta: MetaModel, deployment: Deployment | None, recipe_argument: str | None) -> Explanation:
    """Return the report. `recipe_argument` is the recipe as the serve line should give it."""
    build, resolver = meta.build, meta.resolver
    memory = MemoryModel(meta, deployment or _with_no_flags(meta))
    weights, types = memory.weights, memory.cache_types(build.notes.append)
    layers = [LayerReport.of(part.plan, part.shards, part.plan.layer.name, part.bytes) for part in weights.parts]
    cards, card_warnings = _cards(memory, types)
    serve_line = memory.serve_line(meta.name, recipe_argument, types) if deployment else ""
    unused = resolver.usage.unused()
    given_up = kernels_given_up(build.plans.values(), build.machine)
    explanation = Explanation(
        target=build.machine.target.name,
        tp=weights.tp,
        total_bytes=weights.total_bytes,
        other_bytes=weights.other_bytes,
        layers=with_forecast_kernels(layers, build),
        unused_rules=[entry.rule.text for entry in unused],
        warnings=[*map(str, unused), *dict.fromkeys(build.notes), *resolver.warnings(), *given_up, *card_warnings],
        cards=cards,
        kv_cache=cache_setting(types) if types else None,
        deployment=_deployment_report(memory, types, serve_line) if deployment else None,
    )
    costs = CostModel(build.machine, resolver.recipe.autotune, measurements=_measurements(build))
    return with_speeds(explanation, list(map(_workload, weights.parts)), costs)


def _with_no_flags(meta: MetaModel) -> Deployment:
    """Return about what `vllm serve` does by default, on a card that is yet to be chosen."""
    target = meta.build.machine.target
    return Deployment(
        card=target.name,
        target=target,
        memory_bytes=0,
        context=meta.config.model_config.max_model_len,
        users=_USERS_WITH_NO_FLAGS,
        tp=meta.build.tp_size or 1,
    )


def _cards(memory: MemoryModel, types: dict[int, str]) -> tuple[list[CardReport], list[str]]:
    """Return the room on the target's common cards, and a warning if the tokens are not known."""
    cards, warnings = [], []
    for card in cards_of(memory.deployment.target):
        on_card = dataclasses.replace(memory.deployment, card=card.name, memory_bytes=int(card.gibibytes * GIB))
        left, tokens = memory.moved_to(on_card).room - memory.weights.total_bytes, None
        try:
            tokens = memory.capacity(types, left).tokens
        except UnsupportedError as failure:
            warnings = [str(failure)]
        cards.append(CardReport(card.name, left, tokens))
    return cards, warnings


def _deployment_report(memory: MemoryModel, types: dict[int, str], serve_line: str) -> DeploymentReport:
    deployment, weight_bytes = memory.deployment, memory.weights.total_bytes
    cache_bytes = memory.cache_bytes(types)
    fits = weight_bytes + cache_bytes <= memory.room
    room = memory.capacity(types, memory.room - weight_bytes)
    return DeploymentReport(
        description=str(deployment),
        card=deployment.card,
        context=deployment.context,
        users=deployment.users,
        fits=fits,
        weight_bytes=weight_bytes,
        kv_cache_bytes=cache_bytes,
        max_users=room.users,
        max_tokens=room.tokens,
        memory=memory.breakdown(weight_bytes, types),
        serve=serve_line if fits else None,
        nearest=[] if fits else memory.nearest(weight_bytes, types),
    )


def _measurements(build: ModelBuild) -> Measurements | None:
    """Return the lookup in this machine's timing table, if this machine is the target."""
    config, target = build.kernels.config, build.machine.target
    if config is None or target != local_target():
        return None
    return TableTimes(local_torch_device(), target, config.model_config.dtype).measured


def _workload(part: Part) -> Workload | None:
    moe = part.module.moe_config if isinstance(part.module, RoutedExperts) else None
    top_k, has_bias = (moe.experts_per_token, moe.has_bias) if moe else (0, takes_bias(part.module))
    return Workload.of(part.plan.layer, part.held, top_k=top_k, has_bias=has_bias) if part.held else None
