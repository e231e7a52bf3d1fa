"""Draw a plan: predicted KL against size, and a map of the layers by precision."""

from pathlib import Path
from typing import Any

import numpy as np

from vllm_mixedq.errors import MixedqError, printable
from vllm_mixedq.planner.scoring.scores import KL
from vllm_mixedq.planner.search.budgets import Budget
from vllm_mixedq.planner.search.problem import AllocationProblem, Picks
from vllm_mixedq.planner.search.recipe_text import kind_of
from vllm_mixedq.utils import extras, output

_FORMATS = (".png", ".svg", ".pdf")
_POINTS = 20
_MAX_BITS = 8.6


def require_drawable(path: Path, force: bool) -> None:
    extras.require("matplotlib")
    if path.suffix.lower() not in _FORMATS:
        raise MixedqError(f"cannot draw {printable(str(path))}. Give a path that ends in {', '.join(_FORMATS)}.")
    output.require_writable(path, force)


def draw(problem: AllocationProblem, picks: Picks, path: Path) -> None:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7.5), layout="constrained")
    FigureCanvasAgg(figure)
    figure.suptitle(printable(problem.scores.model), parse_math=False)
    curve, layers = figure.subplots(2, 1, height_ratios=(3, 1))
    _draw_curve(curve, problem, picks)
    figure.colorbar(_draw_layers(layers, problem, picks), ax=layers, label="bits", extend="max", pad=0.01)
    with output.replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)


def _draw_curve(axes: Any, problem: AllocationProblem, picks: Picks) -> None:
    def point(picked: Picks) -> tuple[float, float]:
        return problem.outline.bits(problem.resolved(picked)), problem.sensitivity(picked)

    smallest = {unit: int(np.argmin([c.size for c in candidates])) for unit, candidates in problem.candidates.items()}
    least, most = point(smallest)[0] + 1e-6, max(_MAX_BITS, point(picks)[0])
    # The curve is steepest at its start.
    sizes = least + max(0.0, most - least) * np.linspace(0, 1, _POINTS) ** 1.6
    best = [point(problem.solve(Budget("bits", bits))) for bits in sizes]
    axes.plot(*zip(*sorted([*best, point(picks)]), strict=True), label="the best mix at each size")
    axes.plot(*point(picks), "*", markersize=15, color="crimson", label="this plan")
    uniform = {name: point(picked) for name, picked in _uniform_picks(problem).items()}
    uniform = {name: at for name, at in uniform.items() if at[1] > 0}
    axes.scatter(*np.array(list(uniform.values())).reshape(-1, 2).T, s=14, color="gray", label="one scheme throughout")
    strategy = problem.scores.settings.strategy
    axes.set(xlabel="bits a weight, scales included", ylabel="predicted KL" if strategy == KL else f"{strategy} score")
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
    places = {unit: {c.label: n for n, c in enumerate(cs)} for unit, cs in problem.candidates.items() if len(cs) > 1}
    names = [name for name in next(iter(places.values()), {}) if all(name in own for own in places.values())]
    return {name: {unit: places[unit][name] if unit in places else 0 for unit in problem.candidates} for name in names}


def _draw_layers(axes: Any, problem: AllocationProblem, picks: Picks) -> Any:
    units = problem.outline.counted
    kinds = list(dict.fromkeys(map(kind_of, units)))
    grid = np.full((len(kinds), max(unit.layer_idx or 0 for unit in units) + 1), np.nan)
    for unit in units:
        size = problem.candidates[unit.name][picks[unit.name]].size
        grid[kinds.index(kind_of(unit)), unit.layer_idx] = 8 * size / unit.num_weights
    axes.set_yticks(range(len(kinds)), map(printable, kinds), fontsize=8, parse_math=False)
    axes.set_xlabel("decoder layer")
    axes.xaxis.get_major_locator().set_params(integer=True)
    return axes.imshow(grid, aspect="auto", vmin=min(3, np.nanmin(grid)), vmax=_MAX_BITS)
