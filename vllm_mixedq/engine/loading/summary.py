"""The short table that the engine logs at load."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby

from vllm_mixedq.recipes.handover import kernels_given_up
from vllm_mixedq.recipes.plans import LayerPlan
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.schemes.kernel_support import Machine
from vllm_mixedq.schemes.kv_cache import NONE
from vllm_mixedq.utils.formatting import counted, format_bytes, format_table


def format_fallbacks(counts: Counter[str]) -> list[str]:
    return [f"fallback in {counted(count, 'layer')}: {step}" for step, count in counts.most_common()]


def format_handovers(reasons: Iterable[str | None]) -> list[str]:
    """Return a line for each reason why layers go to stock vLLM's method. A layer that does not has None."""
    counts = Counter(filter(None, reasons))
    return [f"stock's method in {counted(count, 'layer')}: {reason}" for reason, count in counts.most_common()]


def format_cache_types(types: Mapping[int, str]) -> list[str]:
    """Return a line that names each KV-cache type and its layers, unless all have 16 bits."""
    spans: dict[str, list[str]] = {}
    for name, run in groupby(sorted(types), key=types.__getitem__):
        first, *others = run
        spans.setdefault(name, []).append(f"{first}-{others[-1]}" if others else str(first))
    if len(spans) < 2:
        return [f"KV cache: {name}" for name in spans if name != NONE]
    return ["KV cache by layer: " + "; ".join(f"{name} in {', '.join(layers)}" for name, layers in spans.items())]


def summary_table(
    plans: Collection[LayerPlan], tied: set[str], recipe: Recipe, machine: Machine, in_one_launch: Collection[str] = ()
) -> str:
    counts: Counter[tuple[str, ...]] = Counter()
    sizes: Counter[tuple[str, ...]] = Counter()
    fallbacks: Counter[str] = Counter()
    for plan in plans:
        for part in plan.parts():
            key = *part[0].scheme_names[1:], part[0].kernel
            counts[key] += 1
            sizes[key] += 0 if plan.layer.name in tied else plan.bytes_of(part) or 0
        fallbacks.update({str(step) for shard in plan.shards for step in shard.fallbacks})
    rows = [(*key, str(count), format_bytes(sizes[key])) for key, count in counts.most_common()]
    lines = format_table([("weight", "input", "kernel", "layers", "bytes"), *rows], num_right_aligned=2)
    split = [plan.layer.name for plan in plans if len(plan.parts()) > 1]
    if num_together := sum(name in in_one_launch for name in split):
        lines.append(f"parts share one launch in {num_together} of {counted(len(split), 'split layer')}")
    lines += format_fallbacks(fallbacks) + format_handovers(plan.why_stock for plan in plans)
    lines += kernels_given_up(plans, machine)
    stand_in = ", on the CPU" if machine.target != machine.device else ""
    return "\n  ".join([f"mixedq: {recipe.source}, for {machine.target.label}{stand_in}", *lines])
