"""One budget for the weights and the KV cache: what a deployment leaves of each rank's memory."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_mixedq.errors import MixedqError
from vllm_mixedq.planner.model.outline import UnitOutline
from vllm_mixedq.planner.scoring.scores import CacheChange, Change, cache_unit
from vllm_mixedq.planner.search.budgets import Budget
from vllm_mixedq.planner.search.menu import SchemeCandidate
from vllm_mixedq.planner.search.problem import AllocationProblem, Picks
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.kv_cache import NONE, cache_menus
from vllm_mixedq.utils.sizes import size_text

if TYPE_CHECKING:
    from vllm_mixedq.engine.tools.memory.model import MemoryModel
    from vllm_mixedq.planner.model.outline import Outline

CacheTypes = Mapping[int, str]
CacheMenu = Mapping[int, tuple[str, ...]]
"""The types that each layer may have. Any choice from one menu is a mix that the target runs."""


class DeploymentSolver:
    """Trades the weights' bits against each layer's cache type. `start` resolves the recipe that the user gave."""

    def __init__(self, memory: "MemoryModel", outline: "Outline", start: Resolver) -> None:
        self.memory = memory
        self.shares = {unit.name: self._share(unit) for unit in outline.units}
        """The part of each unit that the fullest rank holds."""
        resolved = outline.resolve(start)
        sizes = {unit.name: unit.bytes_of(resolved[unit.name]) for unit in outline.units}
        if outline.shares_a_table(resolved):
            del sizes[outline.units[-1].name]
        self._other_bytes = memory.weights.total_bytes - sum(size * self.shares[unit] for unit, size in sizes.items())
        self._menus = self._cache_menus(start)

    def _share(self, unit: UnitOutline) -> float:
        return sum(self.memory.rank_share(shard.name) * (shard.rows or 0) for shard in unit.layer.shards) / unit.rows

    def _cache_menus(self, start: Resolver) -> list[CacheMenu]:
        """Return the target's menus, with the types that the recipe gives locked."""
        memory, asked = self.memory, start.recipe.kv_cache
        locked = {layer: name for layer in memory.cache_layers if (name := asked.type_of(layer))}
        menus = [menu for menu in cache_menus(memory.deployment.target, memory.traits) if {*locked.values()} <= {*menu}]
        if not menus:
            return [{layer: (name,) for layer, name in memory.cache_types().items()}]
        return [
            {layer: (locked[layer],) if layer in locked else menu for layer in memory.cache_layers} for menu in menus
        ]

    def uniform_choices(self) -> list[dict[int, str]]:
        """Return each way to give one type to all the layers that are not locked."""
        choices = [
            {layer: name if name in types else types[0] for layer, types in menu.items()}
            for menu in self._menus
            for name in max(menu.values(), key=len, default=(NONE,))
        ]
        return list({tuple(choice.values()): choice for choice in choices}.values())

    def weight_budget(self, types: CacheTypes | None = None) -> Budget:
        """Return the budget for the units beside this cache, or by default beside the smallest one."""
        cache = min(map(self.memory.cache_bytes, self.uniform_choices() if types is None else [types]))
        return Budget("rank", self.memory.room - self._other_bytes - cache)

    def require_possible(self, problem: AllocationProblem) -> None:
        """Raise, with the nearest deployments that fit, if even the smallest plan does not."""
        budget = self.weight_budget()
        if problem.is_possible(budget):
            return
        least = problem.spent(budget, problem.smallest())
        nearest = "".join(f"\n  {flags}" for flags in self.memory.nearest(round(least + self._other_bytes)))
        raise MixedqError(
            f"no plan fits {self.memory.deployment}. With this menu, and the layers that are locked or stay as stored, "
            f"the smallest is {size_text(least - budget.amount)} too large on each rank. These fit:{nearest}"
        )

    def with_cache(self, problem: AllocationProblem, menu: CacheMenu | None = None) -> AllocationProblem:
        """Return the problem with a unit for each layer's cache, whose types are by default those of every menu."""
        if menu is None:
            layers = self.memory.cache_layers
            menu = {layer: tuple(dict.fromkeys(name for one in self._menus for name in one[layer])) for layer in layers}
        caches = {cache_unit(layer): [self._candidate(layer, name) for name in names] for layer, names in menu.items()}
        return replace(problem, candidates={**problem.candidates, **caches})

    def _candidate(self, layer: int, name: str) -> SchemeCandidate:
        changes: dict[Change, float] = {} if name == NONE else {CacheChange(name): 1.0}
        return SchemeCandidate(name, (), self.memory.layer_bytes(layer, name), changes)

    def solve(self, problem: AllocationProblem) -> tuple[Picks, dict[int, str]]:
        """Return the units' picks and the cache types with the least damage together.

        A knapsack takes each layer's cache at its own size, but vLLM may pad pages. So each mix that the knapsack
        proposes, and each single type, gets its real size, and the weights are solved for again in what is left.
        """
        solutions = []
        for types in [*self.uniform_choices(), *self._mixes(problem)]:
            if problem.is_possible(budget := self.weight_budget(types)):
                solutions.append((problem.solve(budget), types))
        if not solutions:
            self.require_possible(problem)
        return min(solutions, key=lambda one: problem.sensitivity(one[0]) + self.cache_damage(problem, one[1]))

    def _mixes(self, problem: AllocationProblem) -> Iterator[dict[int, str]]:
        for menu in self._menus:
            if any(len(types) > 1 for types in menu.values()):
                joint = self.with_cache(problem, menu)
                widest = {layer: types[0] for layer, types in menu.items()}
                unpadded = sum(self.memory.layer_bytes(layer, name) for layer, name in widest.items())
                budget = Budget("rank", self.weight_budget(widest).amount + unpadded)
                if joint.is_possible(budget):
                    picks = joint.solve(budget)
                    yield {layer: types[picks[cache_unit(layer)]] for layer, types in menu.items()}

    def cache_damage(self, problem: AllocationProblem, types: CacheTypes, length: int | None = None) -> float:
        """Return the predicted KL of the cache, on the whole samples or on their first `length` tokens."""
        quantized = ((layer, name) for layer, name in types.items() if name != NONE)
        return sum(problem.scores.of(cache_unit(layer), {CacheChange(name, length): 1.0}) for layer, name in quantized)

    def weight_bytes(self, problem: AllocationProblem, picks: Picks) -> int:
        """Return about what the weights take on the fullest rank."""
        return round(self._other_bytes + problem.spent(Budget("rank", 0), picks))

    def solve_exactly(
        self, problem: AllocationProblem, recipe_of: Callable[[Picks, CacheTypes], Mapping[str, object]]
    ) -> tuple[Picks, dict[int, str], int]:
        """Return `solve`'s answer and its weights' bytes, once vLLM's own model under that recipe confirms the fit."""
        while True:
            picks, types = self.solve(problem)
            exact = self.memory.weight_bytes(recipe_of(picks, types))
            excess = exact + self.memory.cache_bytes(types) - self.memory.room
            if excess <= 0:
                return picks, types, exact
            self._other_bytes += max(excess, exact - self.weight_bytes(problem, picks))

    def serve_command(self, model: str, recipe_path: str, types: CacheTypes, *, is_exported: bool) -> str:
        """Return the command that serves the recipe, or the two that export it and serve the export."""
        line = self.memory.serve_line(model, None if is_exported else recipe_path, types)
        if not is_exported:
            return line
        _, _, name, *flags = shlex.split(line)
        source_flags = flags[: flags.index("--quantization")]
        export = ["mixedq", "quantize", name, *source_flags, "--recipe", recipe_path, "-o", "export"]
        flags = flags[2:] if flags[0] == "--revision" else flags
        return f"{shlex.join(export)} && {shlex.join(['vllm', 'serve', 'export', *flags])}"
