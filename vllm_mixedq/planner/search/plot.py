"""Draw a plan: predicted KL against size, or against context beside where the memory goes, and each layer's bits."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vllm_mixedq.errors import MixedqError, printable
from vllm_mixedq.planner.scoring.scores import KL, CacheChange, Change, ScoreRequests, cache_unit
from vllm_mixedq.planner.search.budgets import Budget
from vllm_mixedq.planner.search.deployment import CacheTypes, DeploymentSolver
from vllm_mixedq.planner.search.problem import AllocationProblem, Picks
from vllm_mixedq.planner.search.recipe_text import kind_of
from vllm_mixedq.planner.search.splits import SplitCandidate
from vllm_mixedq.schemes.kv_cache import NONE, cache_bits
from vllm_mixedq.utils import extras, output
from vllm_mixedq.utils.formatting import format_bytes
from vllm_mixedq.utils.sizes import GIB, MIB

_FORMATS = (".png", ".svg", ".pdf")
_POINTS = 20
_MAX_BITS = 8.6


def require_drawable(path: Path, force: bool) -> None:
    extras.require("matplotlib")
    if path.suffix.lower() not in _FORMATS:
        raise MixedqError(f"cannot draw {printable(str(path))}. Give a path that ends in {', '.join(_FORMATS)}.")
    output.require_writable(path, force)


def requests_by_length(problem: AllocationProblem, solver: DeploymentSolver, types: CacheTypes) -> ScoreRequests:
    """Return the scores of the cache on shorter text, which the plot of a deployment shows."""
    requests: dict[str, list[Change]] = defaultdict(list)
    for choice in (types, *solver.uniform_choices()):
        for layer, name in choice.items():
            if name != NONE:
                requests[cache_unit(layer)] += (CacheChange(name, length) for length in _shorter_lengths(problem))
    return {unit: list(dict.fromkeys(changes)) for unit, changes in requests.items()}


def _shorter_lengths(problem: AllocationProblem) -> list[int]:
    return [length for part in (16, 4) if (length := problem.scores.settings.seq_length // part) > 1]


def draw(
    problem: AllocationProblem,
    picks: Picks,
    path: Path,
    *,
    budget: Budget,
    solver: DeploymentSolver | None,
    types: CacheTypes,
) -> None:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7.5), layout="constrained")
    FigureCanvasAgg(figure)
    title = problem.scores.model + (f": {solver.memory.deployment}" if solver else "")
    figure.suptitle(printable(title), parse_math=False)
    if solver is None:
        curve, layers = figure.subplots(2, 1, height_ratios=(3, 1))
        _draw_curve(curve, problem, picks, is_in_bytes=budget.kind == "size")
    else:
        memory, contexts, layers = figure.subplots(3, 1, height_ratios=(1, 4, 2))
        _draw_memory(memory, solver.memory.breakdown(solver.weight_bytes(problem, picks), types))
        _draw_contexts(contexts, problem, picks, solver, types)
    image = _draw_layers(layers, problem, picks, solver, types)
    figure.colorbar(image, ax=layers, label="bits", extend="max", pad=0.01)
    with output.replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)


def _draw_memory(axes: Any, parts: Sequence[Any]) -> None:
    """Draw one rank's memory as a bar."""
    left = 0.0
    unit, scale = ("GiB", GIB) if sum(part.bytes for part in parts) >= GIB else ("MiB", MIB)
    for part in (part for part in parts if part.bytes > 0):
        label = f"{part.name}, {format_bytes(part.bytes)}" + (" (assumed)" if part.is_assumed else "")
        axes.barh(0, part.bytes / scale, left=left, label=label, hatch="//" if part.is_assumed else None)
        left += part.bytes / scale
    axes.set(xlabel=f"{unit} on each rank", xlim=(0, left), yticks=[])
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, fontsize=8, frameon=False)


def _draw_contexts(
    axes: Any, problem: AllocationProblem, picks: Picks, solver: DeploymentSolver, types: CacheTypes
) -> None:
    """Draw the damage against the length of the text, for this plan and for the best with each single cache type."""
    shorter = _shorter_lengths(problem)
    lengths = [*shorter, problem.scores.settings.seq_length]

    def line(picked: Picks, choice: CacheTypes, **style: Any) -> None:
        of_cache = [solver.cache_damage(problem, choice, length) for length in (*shorter, None)]
        axes.plot(lengths, problem.sensitivity(picked) + np.array(of_cache), marker="o", **style)

    line(picks, types, label="this plan", color="black", linewidth=3)
    for choice in solver.uniform_choices():
        if problem.is_possible(budget := solver.weight_budget(choice)):
            name = " and ".join(dict.fromkeys(choice.values())) or NONE
            line(problem.solve(budget), choice, label=f"the best with the cache in {name}", linewidth=1)
    axes.set(xlabel="tokens of context", ylabel="predicted KL", xscale="log")
    axes.set_xticks(lengths, map(str, lengths))
    axes.set_xticks([], minor=True)
    if problem.sensitivity(picks) > 0:
        axes.set_yscale("log", nonpositive="mask")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)


def _draw_curve(axes: Any, problem: AllocationProblem, picks: Picks, *, is_in_bytes: bool) -> None:
    measure = Budget("size" if is_in_bytes else "bits", 0)
    scale = 1 if not is_in_bytes else GIB if problem.spent(measure, picks) >= GIB else MIB

    def point(picked: Picks) -> tuple[float, float]:
        return problem.spent(measure, picked) / scale, problem.sensitivity(picked)

    least = point(problem.smallest())[0] + 1e-6
    most = least * _MAX_BITS / problem.outline.bits(problem.resolved(problem.smallest()))
    # The curve is steepest at its start.
    sizes = least + max(0.0, most - least, point(picks)[0] - least) * np.linspace(0, 1, _POINTS) ** 1.6
    best = [point(problem.solve(measure._replace(amount=size * scale))) for size in sizes]
    axes.plot(*zip(*sorted([*best, point(picks)]), strict=True), label="the best mix at each size")
    axes.plot(*point(picks), "*", markersize=15, color="crimson", label="this plan")
    uniform = {name: point(picked) for name, picked in _uniform_picks(problem).items()}
    uniform = {name: at for name, at in uniform.items() if at[1] > 0}
    axes.scatter(*np.array(list(uniform.values())).reshape(-1, 2).T, s=14, color="gray", label="one scheme throughout")
    strategy = problem.scores.settings.strategy
    unit = {1: "bits a weight, scales included", MIB: "MiB of weights", GIB: "GiB of weights"}[scale]
    axes.set(xlabel=unit, ylabel="predicted KL" if strategy == KL else f"{strategy} score")
    if best[0][1] > 0:
        axes.set_yscale("log", nonpositive="mask")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    _label(axes, uniform)


def _label(axes: Any, points: dict[str, tuple[float, float]]) -> None:
    """Label the points, moving each label up until it clears those before it."""
    from matplotlib.text import Text

    axes.figure.draw_without_rendering()
    boxes: list[Any] = []
    for name, at in sorted(points.items(), key=lambda item: item[1][1]):
        line = {"arrowstyle": "-", "color": "silver", "linewidth": 0.5, "relpos": (0, 0.5)}
        label = axes.annotate(name, at, (7, -2), textcoords="offset points", fontsize=7, arrowprops=line)
        label.update_positions(renderer := axes.figure.canvas.get_renderer())
        while (box := Text.get_window_extent(label, renderer)).count_overlaps(boxes):
            label.xyann = (7, label.xyann[1] + 2)
            label.update_positions(renderer)
        boxes.append(box)


def _uniform_picks(problem: AllocationProblem) -> dict[str, Picks]:
    """Return the plans that give one scheme to every unit that has a candidate."""
    places = {
        unit: {c.label: place for place, c in enumerate(own) if not isinstance(c, SplitCandidate)}
        for unit, own in problem.candidates.items()
        if len(own) > 1
    }
    names = [name for name in next(iter(places.values()), {}) if all(name in own for own in places.values())]
    return {name: {unit: places[unit][name] if unit in places else 0 for unit in problem.candidates} for name in names}


def _draw_layers(
    axes: Any, problem: AllocationProblem, picks: Picks, solver: DeploymentSolver | None, types: CacheTypes
) -> Any:
    units = problem.outline.counted
    kinds = [*dict.fromkeys(map(kind_of, units)), *(["KV cache"] if types else [])]
    grid = np.full((len(kinds), max(unit.layer_idx or 0 for unit in units) + 1), np.nan)
    for unit in units:
        size = problem.candidates[unit.name][picks[unit.name]].size
        grid[kinds.index(kind_of(unit)), unit.layer_idx] = 8 * size / unit.num_weights
    if solver is not None:
        for layer, name in types.items():
            grid[-1, layer] = cache_bits(name, solver.memory.traits.head_sizes[0])
    axes.set_yticks(range(len(kinds)), map(printable, kinds), fontsize=8, parse_math=False)
    axes.set_xlabel("decoder layer")
    axes.xaxis.get_major_locator().set_params(integer=True)
    return axes.imshow(grid, aspect="auto", vmin=min(3, np.nanmin(grid)), vmax=min(_MAX_BITS, np.nanmax(grid) + 0.5))
