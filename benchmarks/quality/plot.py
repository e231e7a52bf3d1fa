"""The accuracy benchmark's figure: the dense model's KL by size, and by kind of text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .rows import KINDS, ROWS
from .tables import Result

# Ours are in colours, and everything else is grey and told apart by its marker.
_STYLES = {
    "release": ("0.1", "o"),
    "llama_cpp": ("0.45", "s"),
    "llm_compressor": ("0.45", "^"),
    "autoround": ("0.45", "D"),
}
_COLOURS = {
    ("data", False): "tab:blue",
    ("data", True): "tab:red",
    ("blend", False): "tab:cyan",
    ("blend", True): "tab:orange",
    ("own", False): "tab:green",
    ("own", True): "tab:olive",
}


def _style(result: Result) -> dict[str, Any]:
    row = ROWS[result["row"]]
    is_stronger = ("--fold" if row.text == "own" else "best") in (row.flags or ())
    colour, marker = _STYLES.get(row.tool) or (_COLOURS[row.text, is_stronger], "o")
    return {"color": colour, "marker": marker, "markerfacecolor": "white" if row.text == "own" else colour}


def draw(pyplot: Any, results: Sequence[Result], path: Path) -> None:
    series: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: result["bits"]):
        row = ROWS[result["row"]]
        if not row.is_moe and row.flags is not None and result["bits"] < 16:
            series.setdefault("llama.cpp" if row.tool == "llama_cpp" else row.label, []).append(result)
    if not series:
        return
    picture, (by_size, by_kind) = pyplot.subplots(1, 2, figsize=(11, 5.2), layout="constrained")
    on_every_kind = []
    for label, own in series.items():
        points = [(one["bits"], one["texts"]["prose"]["kl"], one["texts"]["prose"]["kl_se"]) for one in own]
        by_size.errorbar(*zip(*points, strict=True), label=label, linewidth=1, **_style(own[0]))
        for one, (bits, kl, _) in zip(own, points, strict=True):
            if label == "llama.cpp":
                by_size.annotate(one["label"].split()[1], (bits, kl), (6, 2), textcoords="offset points", fontsize=8)
        # Of llama.cpp's types this is IQ4_XS, the larger and the better.
        on_every_kind += [one for one in own if len(one["texts"]) > 1][-1:]
    on_every_kind.sort(key=lambda one: -one["texts"]["prose"]["kl"])
    for number, one in enumerate(on_every_kind):
        shift = 0.7 * ((number + 0.5) / len(on_every_kind) - 0.5)
        points = [(KINDS.index(kind) + shift, text["kl"], text["kl_se"]) for kind, text in one["texts"].items()]
        by_kind.errorbar(*zip(*points, strict=True), linestyle="none", linewidth=1, **_style(one))
    for place in range(1, len(KINDS), 2):
        by_kind.axvspan(place - 0.5, place + 0.5, color="0.95", zorder=0)
    by_size.set(xlabel="bits a weight, scales included", ylabel="KL from the base model", title="Held-out prose")
    by_size.margins(x=0.1)
    by_kind.set(xticks=range(len(KINDS)), xticklabels=KINDS, xlim=(-0.5, len(KINDS) - 0.5))
    by_kind.set_title("Each kind of text at 4.25 bits (llama.cpp: IQ4_XS)")
    for axes in (by_size, by_kind):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(pyplot.LogLocator(subs=(1, 2, 3, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.grid(axis="y", color="0.88")
    picture.suptitle(f"{Path(own[0]['model']).name}: lower is better")
    picture.legend(loc="outside lower center", ncols=4, fontsize="small", frameon=False)
    pyplot.savefig(path, dpi=100)
