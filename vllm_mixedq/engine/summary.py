"""The short table that the engine logs at load."""

from collections import Counter
from collections.abc import Iterable, Sequence

from vllm_mixedq.recipes.plans import LayerPlan
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.schemes.kernels import Machine
from vllm_mixedq.schemes.names import name_of


def format_bytes(count: float) -> str:
    unit = next((power for power in (3, 2) if abs(count) >= 1024**power), 1)
    return f"{count / 1024**unit:.1f} {' KMG'[unit]}iB"


def format_table(rows: Sequence[Sequence[str]], num_right_aligned: int) -> list[str]:
    """Lay out plain columns, which stay whole in a log or a pipe. The last few are numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    first_number = len(widths) - num_right_aligned
    return [
        "  ".join(
            cell.rjust(width) if index >= first_number else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def format_fallbacks(counts: Counter[str]) -> list[str]:
    return [f"fallback in {count} layer{'s' * (count > 1)}: {step}" for step, count in counts.most_common()]


def summary_table(plans: Iterable[LayerPlan], tied: set[str], recipe: Recipe, machine: Machine) -> str:
    counts: Counter[tuple[str, ...]] = Counter()
    sizes: Counter[tuple[str, ...]] = Counter()
    fallbacks: Counter[str] = Counter()
    for plan in plans:
        for part in plan.parts():
            key = name_of(part[0].weight), name_of(part[0].input), part[0].kernel
            counts[key] += 1
            sizes[key] += 0 if plan.layer.name in tied else plan.bytes_of(part) or 0
        fallbacks.update({step for shard in plan.shards for step in shard.fallbacks})
    rows = [(*key, str(count), format_bytes(sizes[key])) for key, count in counts.most_common()]
    lines = format_table([("weight", "input", "kernel", "layers", "bytes"), *rows], num_right_aligned=2)
    lines += format_fallbacks(fallbacks)
    stand_in = ", on the CPU" if machine.target != machine.device else ""
    return "\n  ".join([f"mixedq: {recipe.source}, for {machine.target.label}{stand_in}", *lines])
