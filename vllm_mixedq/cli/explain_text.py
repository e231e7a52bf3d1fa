"""An `Explanation` as text for people."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from vllm_mixedq.engine.loading.summary import format_fallbacks, format_handovers
from vllm_mixedq.engine.tools.report import (
    Capacity,
    DeploymentReport,
    Explanation,
    LayerReport,
    SpeedReport,
    format_parts,
)
from vllm_mixedq.errors import printable
from vllm_mixedq.utils.formatting import format_bytes, format_speedups, format_table

_LAYER_NUMBER = re.compile(r"(?<=\.)\d{1,9}(?=\.)")
_EXPERT_NUMBER = re.compile(r"experts\.(\d{1,9})\.\w+$")


def render(explanation: Explanation) -> str:
    if explanation.total_bytes is None:
        sections = [[f"target {explanation.target}"]]
        sections += [_one_layer(layer, explanation.estimated_for) for layer in explanation.layers]
    else:
        sections = [_folded_table(explanation.layers), _fallbacks(explanation.layers), _totals(explanation)]
        sections += [_deployment(explanation.deployment)] if explanation.deployment else []
    sections.append([f"warning: {warning}" for warning in explanation.warnings])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def _one_layer(layer: LayerReport, device: str | None) -> list[str]:
    """Return the lines that describe a layer named with --layer."""
    others = _short_names(shard for shard in layer.shards if shard != layer.name)
    rows = [
        ("stored", layer.stored),
        ("weight", layer.weight),
        ("input", layer.input),
        ("kernel", layer.kernel),
    ]
    if layer.speed and layer.weight != "none":
        rows.append(("speed", _speed(layer.speed, layer.kernel, device)))
    if others:
        rows.append(("runs with", ", ".join(others)))
    rows += [("why", reason) for reason in layer.why] + [("fallback", step) for step in layer.fallbacks]
    return [layer.name, *(f"  {line}" for line in format_table(rows, num_right_aligned=0))]


def _speed(speed: SpeedReport, default_kernel: str, device: str | None) -> str:
    basis = [f"estimate for {device}"]
    if speed.is_shape_assumed:
        basis.append("at a typical size")
    if speed.kernel != default_kernel:
        basis.append(f"if autotuning picks {speed.kernel}")
    return f"{format_speedups(speed.decode.estimated_speedup, speed.prefill.estimated_speedup)} ({', '.join(basis)})"


def _folded_table(layers: list[LayerReport]) -> list[str]:
    """Return the table of layers, in which those that differ only in their number share a row."""
    parts_of = Counter(layer.name for layer in layers)
    has_times = any(layer.decode_time for layer in layers)
    rows: dict[tuple[str, ...], list[tuple[int, int]]] = defaultdict(list)
    for layer in layers:
        name = layer.name
        if parts_of[name] > 1:
            name += f" ({', '.join(_short_names(layer.shards))})"
        number = _LAYER_NUMBER.search(name)
        before, after = (name[: number.start()], name[number.end() :]) if number else (name, "")
        key: tuple[str, ...] = before, after, layer.stored, layer.weight, layer.input, layer.kernel, layer.rule or ""
        if has_times:
            key += (layer.decode_time or "",)
        rows[key].append((int(number[0]) if number else -1, layer.bytes or 0))
    time_heading = ["a token"] if has_times else []
    table: list[tuple[str, ...]] = [("layer", "stored", "weight", "input", "kernel", "rule", *time_heading, "bytes")]
    for (before, after, *columns), members in rows.items():
        numbers = _ranges(number for number, _ in members) if after else ""
        table.append((before + numbers + after, *columns, format_bytes(sum(size for _, size in members))))
    return format_table(table, num_right_aligned=1)


def _short_names(shards: Iterable[str]) -> list[str]:
    """Name shards within their layer. Experts that differ only in their number share a name."""
    experts: dict[str, list[int]] = defaultdict(list)
    for shard in shards:
        match = _EXPERT_NUMBER.search(shard)
        experts[shard.rpartition(".")[2]] += [int(match[1])] if match else []
    return [f"{_ranges(numbers)}.{leaf}" if numbers else leaf for leaf, numbers in experts.items()]


def _ranges(numbers: Iterable[int]) -> str:
    """Return numbers as text, such as "{0-3,7}"."""
    ordered = sorted(numbers)
    runs = [[number for _, number in run] for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    text = ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return text if len(ordered) == 1 else f"{{{text}}}"


def _fallbacks(layers: list[LayerReport]) -> list[str]:
    fallbacks = Counter(step for layer in layers for step in layer.fallbacks)
    return format_fallbacks(fallbacks) + format_handovers(layer.why_stock for layer in layers)


def _totals(explanation: Explanation) -> list[str]:
    ranks = f" on each of {explanation.tp} ranks" if explanation.tp > 1 else ""
    lines = [f"Weights for {explanation.target}: {format_bytes(explanation.total_bytes or 0)}{ranks}"]
    cache = explanation.kv_cache
    if isinstance(cache, dict):
        cache = "{" + ", ".join(f"{layers}: {name}" for layers, name in cache.items()) + "}"
    if cache and (cache != "none" or explanation.deployment):
        lines.append(f"KV cache: {'16 bits' if cache == 'none' else cache}")
    if explanation.cards and not explanation.deployment:
        rows = [
            (
                card.card,
                format_bytes(card.kv_cache_bytes),
                f"{card.kv_cache_tokens:,} tokens" if card.kv_cache_tokens else "",
            )
            if card.kv_cache_bytes > 0
            else (card.card, "does not fit", "")
            for card in explanation.cards
        ]
        lines.append(f"Left for {'a 16-bit' if cache == 'none' else 'the'} KV cache, after an assumed overhead:")
        lines += [f"  {line}" for line in format_table(rows, num_right_aligned=2)]
    decode, prefill = explanation.estimated_decode_speedup, explanation.estimated_prefill_speedup
    if decode and prefill:
        lines.append(f"Linear layers: {format_speedups(decode, prefill)} (estimate for {explanation.estimated_for})")
    return lines


def _deployment(report: DeploymentReport) -> list[str]:
    verdict = "It fits" if report.fits else "It does not fit"
    room = Capacity(report.max_users, report.max_tokens)
    lines = [f"{verdict}: {report.description}. There is room for {room}.", *format_parts(report.memory)]
    if report.serve:
        return [*lines, "Serve it with:", f"  {report.serve}"]
    lines += ["This recipe fits with:", *(f"  {flags}" for flags in report.nearest)]
    return [*lines, "`mixedq plan`, with the same flags, looks for a recipe that fits."]
