"""The accuracy benchmark's results as Markdown."""

from collections.abc import Iterator, Sequence
from typing import Any

from vllm_mixedq.planner.evaluation.results import paired_ratio

from .rows import KINDS, ROWS

Result = dict[str, Any]

# The KL at each size, and the CPU minutes, that each effort aims for.
EFFORT_TARGETS = {
    "best": ({3.25: 0.105, 4.25: 0.026, 5.0: 0.0105}, 25),
    "normal": ({3.25: 0.13, 4.25: 0.032, 5.0: 0.0125}, 12),
}
# A row, the row that its KL is divided by, and the ratio to stay under.
RATIO_TARGETS = [
    ("own-4.25", "release-own-4.25", 0.65),
    ("own-4.25", "llama-IQ4_XS", 1.0),
    ("own-fold-4.25", "release-own-4.25", 0.65),
    ("own-fold-4.25", "llama-IQ4_XS", 1.0),
    *((f"{effort}moe-{bits}", f"release-moe-{bits}", 0.6) for effort in ("", "fast-") for bits in (3.25, 4.25)),
]
PREDICTION_TARGET = 0.2


def cpu_minutes(result: Result) -> float | None:
    """Return the time of all a row's steps, if each was timed."""
    seconds = list(result["cpu_seconds"].values())
    return sum(seconds) / 60 if seconds and None not in seconds else None


def ratio(result: Result, other: Result, kind: str) -> tuple[float | None, float | None]:
    """Return one row's KL over another's, and the ratio's paired standard error."""
    own, others = result["texts"][kind], other["texts"][kind]
    if own["samples"] != others["samples"]:
        raise SystemExit(f"{result['row']} and {other['row']} were judged on different {kind}. Give both to --rows.")
    return paired_ratio(own["kl_windows"], others["kl_windows"])


def _table(title: str, header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows) if lines else ""


def _kl(text: dict[str, Any] | None) -> str:
    return "" if text is None else f"{text['kl']:z.4f} ± {text['kl_se']:.4f}"


def _measurements(title: str, results: Sequence[Result]) -> str:
    kinds = [kind for kind in KINDS if any(kind in result["texts"] for result in results)]
    lines = [
        [
            result["label"],
            f"{result['bits']:.3f}",
            *(_kl(result["texts"].get(kind)) for kind in kinds),
            f"{result['predicted_kl']:.4f}" if "predicted_kl" in result else "",
            "" if (minutes := cpu_minutes(result)) is None else f"{minutes:.1f}",
        ]
        for result in sorted(results, key=lambda result: (round(result["bits"], 1), -result["texts"]["prose"]["kl"]))
    ]
    return _table(title, ["Method", "Bits", *map(str.capitalize, kinds), "Predicted", "CPU minutes"], lines)


def _targets(results: dict[str, Result]) -> Iterator[tuple[str, str, float, float]]:
    """Yield what was measured, as text and as a number, with the limit that it should stay under."""
    for effort, (kls, max_minutes) in EFFORT_TARGETS.items():
        for bits, limit in kls.items():
            if result := results.get(name := f"{effort}-{bits}"):
                yield f"{name}: KL on prose", _kl(result["texts"]["prose"]), result["texts"]["prose"]["kl"], limit
                if (minutes := cpu_minutes(result)) is not None:
                    yield f"{name}: CPU minutes", f"{minutes:.1f}", minutes, max_minutes
    for name, other, limit in RATIO_TARGETS:
        for kind in KINDS:
            if all(kind in results.get(one, {}).get("texts", ()) for one in (name, other)):
                value, error = ratio(results[name], results[other], kind)
                yield f"{name} over {other}: KL on {kind}", f"{value:.3f} ± {error:.3f}", value, limit
    for name, result in results.items():
        # A prediction is for the calibration's kind of text.
        if ROWS[name].tool == "mixedq" and ROWS[name].text == "data" and ROWS[name].flags is not None:
            error = result["predicted_kl"] / result["texts"]["prose"]["kl"] - 1
            yield f"{name}: relative error of the predicted KL", f"{error:+.2f}", abs(error), PREDICTION_TARGET


def markdown(results: Sequence[Result]) -> str:
    exports = [result for result in results if ROWS[result["row"]].flags is not None]
    tables = [
        _measurements(f"KL from {model}", [result for result in exports if result["model"] == model])
        for model in dict.fromkeys(result["model"] for result in exports)
    ]
    plans = [result for result in results if result not in exports]
    tables.append(_measurements("Planners on one menu, rounded to nearest", plans))
    targets = _targets({result["row"]: result for result in results})
    lines = [[what, text, f"{limit:g}", "yes" if value <= limit else "no"] for what, text, value, limit in targets]
    tables.append(_table("Targets", ["What", "Measured", "At most", "Met"], lines))
    departures = {result["label"]: "; ".join(result["departures"]) for result in results if "departures" in result}
    tables.append(_table("The rivals' settings", ["Method", "Departures from its defaults"], list(departures.items())))
    return "\n".join(filter(None, tables))
