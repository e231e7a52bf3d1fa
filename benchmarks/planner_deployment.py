"""Held-out KL of `plan --gpu`, against the best plan with one cache type, and against one scheme throughout.

The users are so many that a 16-bit cache is twice the 16-bit weights. Each budget is the memory that both would take
at a number of bits. The rivals are the best of their kind by the plan's own scores.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

import yaml
from common import SMOLLM2, print_row, save

from vllm_mixedq import plan
from vllm_mixedq.engine.tools.memory.model import MemoryModel
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.evaluation.divergence import at_the_head
from vllm_mixedq.planner.model.forward import last_hidden_states
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.search.deployment import CacheTypes, DeploymentSolver
from vllm_mixedq.planner.search.problem import AllocationProblem, Picks
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.schemes.deployment import Deployment
from vllm_mixedq.schemes.targets import CPU

Choice = tuple[Picks, CacheTypes]


def one_cache_type(problem: AllocationProblem, solver: DeploymentSolver) -> Iterator[Choice]:
    for types in solver.uniform_choices():
        if problem.is_possible(budget := solver.weight_budget(types)):
            yield problem.solve(budget), types


def uniform(problem: AllocationProblem, solver: DeploymentSolver) -> Iterator[Choice]:
    """Yield each scheme for every layer that fits, with the embedding and the head in it too, or as stored."""
    places = {unit: {c.label: n for n, c in enumerate(candidates)} for unit, candidates in problem.candidates.items()}
    layers = [unit.name for unit in problem.outline.counted]
    vocabulary = [unit.name for unit in problem.outline.units if unit.is_vocabulary]
    for name in set.intersection(*(set(places[unit]) for unit in layers)):
        for chosen in (layers, layers + vocabulary):
            picks = dict.fromkeys(places, 0) | {unit: places[unit].get(name, 0) for unit in chosen}
            for types in solver.uniform_choices():
                if problem.spent(budget := solver.weight_budget(types), picks) <= budget.amount:
                    yield picks, types


def measure(options: argparse.Namespace) -> Iterator[dict[str, object]]:
    one_user = MemoryModel(options.model, Deployment(card="cpu", target=CPU, memory_bytes=0, context=options.context))
    weights = one_user.weights.bytes_at(16)
    users = round(2 * weights / one_user.cache_bytes({}))
    base, quantized = Model(options.model), Model(options.model)
    tokens = load_samples(base, options.held_out, SampleSize(options.samples, options.context))
    base_hidden = last_hidden_states(base, tokens, "Running the base model")
    for bits in options.bits:
        size = int((weights + users * one_user.cache_bytes({})) * bits / 16)
        deployment = {"gpu": f"cpu:{size}B", "context": options.context, "users": users, "overhead": 0}
        planned = plan(options.model, data=options.calibration, rounding="clip", measure=False, **deployment)
        reporter, problem = planned._reporter, planned._problem
        assert reporter is not None and reporter.solver is not None
        solver = reporter.solver
        kinds = {
            "plan": [(planned._picks, planned.kv_cache)],
            "one cache type": one_cache_type(problem, solver),
            "uniform": uniform(problem, solver),
        }
        for kind, choices in kinds.items():
            scored = [(problem.sensitivity(p) + solver.cache_damage(problem, t), p, t) for p, t in choices]
            predicted, picks, types = min(scored, key=lambda entry: entry[0])
            recipe = yaml.safe_load(reporter.text([], picks, types))
            quantized.plans = quantized.resolve(quantized.resolver(load_recipe(recipe), CPU))
            quantized.cache_types = dict(types)
            hidden = last_hidden_states(quantized, tokens, "Running the quantized model")
            found = at_the_head(base, quantized, tokens=tokens, base_hidden=base_hidden, hidden=hidden)
            yield {
                "bits": bits,
                "bytes": size,
                "users": users,
                "kind": kind,
                "weight_bits": problem.outline.bits(problem.resolved(picks)),
                "kv_cache": recipe["kv_cache"],
                "predicted_kl": predicted,
                "kl": found.kl.mean().item(),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--held-out", type=Path, required=True)
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--samples", type=int, default=2, help="of the held-out text")
    parser.add_argument("--bits", type=float, nargs="+", default=[5, 6, 7])
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    rows = []
    for row in measure(options):
        print_row(row)
        rows.append(row)
    kl = {(row["bits"], row["kind"]): float(str(row["kl"])) for row in rows}
    ratios = {
        rival: statistics.geometric_mean(kl[bits, "plan"] / kl[bits, rival] for bits in options.bits)
        for rival in ("one cache type", "uniform")
    }
    print("The plan's KL as a share of its rival's, as a geometric mean:", ratios)
    settings = {"model": options.model, "context": options.context, "samples": options.samples}
    save(options.save, settings | {"ratios": ratios, "rows": rows})


if __name__ == "__main__":
    main()
