"""The tables that `mixedq eval` prints."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from vllm_mixedq.errors import printable
from vllm_mixedq.utils.formatting import counted, format_bytes, format_table, with_error

if TYPE_CHECKING:
    from vllm_mixedq.planner.evaluation.results import Comparison, Evaluation, Subset

_WORST_LAYERS = 10


def render(result: Comparison) -> Iterator[str]:
    rows = result.rows
    yield from _several(result) if rows[1:] else _single(rows[0])
    yield from _subsets("text", rows, [row.kinds for row in rows])
    yield from _subsets("positions", rows, [row.positions for row in rows])
    for row in rows:
        yield from _layers(row)


def _single(row: Evaluation) -> list[str]:
    assert row.worst is not None
    lines = [
        ("KL", f"{_kl(row)}, over {row.tokens:,} tokens, on {row.target}"),
        ("tail", f"{row.kl_p99:.3g} at the 99th percentile, and {row.worst.kl:.3g} at worst"),
        ("worst token", _worst_token(row)),
        ("top-1", f"{row.top1:.1%} the same as the base"),
        ("perplexity", f"{row.ppl:.3f}, and {row.base_ppl:.3f} for the base"),
        ("bits", f"{row.bits:.3f} a weight, and {format_bytes(row.total_bytes)} in all"),
    ]
    if row.kv_cache != "none":
        lines.append(("KV cache", _cache(row)))
    return format_table(lines, num_right_aligned=0)


def _several(result: Comparison) -> Iterator[str]:
    rows = result.rows
    targets = dict.fromkeys(row.target for row in rows)
    yield (
        f"Against {printable(result.base)}, whose perplexity is {rows[0].base_ppl:.3f}, over {rows[0].tokens:,} "
        f"tokens, on {' and '.join(targets)}. Ratios are to the first row, and paired."
    )
    table = [["", "bits", "size", "KL", "ratio", "99th", "worst", "top-1", "perplexity"]]
    for row in rows:
        assert row.worst is not None
        name = f"{row.name} on {row.target}" if len(targets) > 1 else row.name
        sizes, tail = [f"{row.bits:.3f}", format_bytes(row.total_bytes)], [f"{row.kl_p99:.3g}", f"{row.worst.kl:.3g}"]
        table.append([name, *sizes, _kl(row), _ratio(row), *tail, f"{row.top1:.1%}", f"{row.ppl:.3f}"])
    yield from ("", *format_table(table, num_right_aligned=len(table[0]) - 1))
    yield from ("", *format_table([("", "worst token"), *((row.name, _worst_token(row)) for row in rows)], 0))
    if any(row.kv_cache != "none" for row in rows):
        yield from ("", *format_table([("", "KV cache"), *((row.name, _cache(row)) for row in rows)], 0))


def _subsets(title: str, rows: Sequence[Evaluation], subsets: Sequence[Mapping[str, Subset]]) -> Iterator[str]:
    """Yield a line for each row in each subset, unless one subset is everything."""
    if len(subsets[0]) < 2:
        return
    table = [[title, "", "samples", "KL", "ratio"]]
    for name in subsets[0]:
        for number, (row, own) in enumerate(zip(rows, subsets, strict=True)):
            count = str(len(own[name].kl_windows))
            table.append(["" if number else printable(name), row.name, count, _kl(own[name]), _ratio(own[name])])
    yield ""
    yield from format_table(table, 3) if rows[1:] else format_table([[line[0], *line[2:4]] for line in table], 2)


def _layers(row: Evaluation) -> Iterator[str]:
    if row.by_layer is None:
        return
    if not row.by_layer:
        yield from ("", f"No layer of {row.name} differs from the base's.")
        return
    total = sum(layer.kl for layer in row.by_layer)
    yield from ("", f"Estimated KL of each layer of {row.name} alone: {total:.3g} in all, and {row.kl:.3g} measured.")
    by_part: dict[str, float] = defaultdict(float)
    by_depth: dict[int, float] = defaultdict(float)
    for layer in row.by_layer:
        by_part[layer.part] += layer.kl
        if layer.layer_idx is not None:
            by_depth[layer.layer_idx] += layer.kl
    worst = row.by_layer[:_WORST_LAYERS]
    for title, values in (
        (f"the worst {len(worst)} of {counted(len(row.by_layer), 'layer')}", {layer.name: layer.kl for layer in worst}),
        ("kind of layer", dict(sorted(by_part.items(), key=lambda item: -item[1]))),
        ("decoder layer", {str(layer_idx): kl for layer_idx, kl in sorted(by_depth.items())}),
    ):
        lines = [(printable(name), f"{kl:.2e}", f"{kl / total:.1%}") for name, kl in values.items()]
        yield from ("", *format_table([(title, "KL", "share"), *lines], 2)) if lines else ()


def _kl(values: Evaluation | Subset) -> str:
    return with_error(values.kl, values.kl_se, digits=4)


def _ratio(values: Evaluation | Subset) -> str:
    return "" if values.ratio is None else with_error(values.ratio, values.ratio_se)


def _worst_token(row: Evaluation) -> str:
    worst = row.worst
    assert worst is not None
    where = f"position {worst.position} of sample {worst.sample} ({printable(worst.kind)})"
    return f"'{worst.token}' after '{worst.context}', at {where}"


def _cache(row: Evaluation) -> str:
    return row.kv_cache if isinstance(row.kv_cache, str) else json.dumps(row.kv_cache)
