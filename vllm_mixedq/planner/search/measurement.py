"""Measure a plan on held-out text, beside the best uniform scheme. Only a plan that is measured imports torch."""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import yaml

from vllm_mixedq.errors import MixedqError
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.sources import CalibrationData, data_name
from vllm_mixedq.planner.model.costs.estimate import RunEstimate
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.planner.scoring.scores import KL, Scores
from vllm_mixedq.planner.search.report import Plan, Reporter
from vllm_mixedq.planner.search.uniform import best_uniform
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.recipes.recipe import Recipe
from vllm_mixedq.schemes.targets import Target
from vllm_mixedq.utils import extras
from vllm_mixedq.utils.formatting import cause_of, with_error

if TYPE_CHECKING:
    from vllm_mixedq.planner.model.layerwise import Model
    from vllm_mixedq.planner.search.held_out import HeldOutRun

# A uniform scheme beats the plan if the ratio is above 1 by this many standard errors.
_SIGNIFICANT = 2


@dataclass
class Measurer:
    """Measures the answer of one run of `plan`. `start` is its starting recipe."""

    files: ModelFiles
    data: CalibrationData | None
    scores: Scores
    data_free_size: SampleSize
    """The samples to take if the scores read no text."""
    start: Recipe
    target: Target

    @property
    def size(self) -> SampleSize:
        """That of the calibration. Scoring lowers it if the data is short."""
        settings = self.scores.settings
        return SampleSize(settings.num_samples, settings.seq_length) if settings.strategy == KL else self.data_free_size

    @functools.cached_property
    def _base(self) -> "Model":
        extras.require("accelerate")
        from vllm_mixedq.planner.model.layerwise import Model

        return Model(self.files)

    @property
    def _run(self) -> "HeldOutRun":
        from vllm_mixedq.planner.search.held_out import HeldOutRun

        return HeldOutRun(self._base, self.data, self.size, self.target)

    def estimate(self) -> RunEstimate:
        return self._run.estimate(self.start)

    def measured(self, plan: Plan, reporter: Reporter) -> Plan:
        """Return the plan with its measurement, or with a warning if that fails."""
        try:
            plan = self._measured(plan, reporter)
        # torch raises a RuntimeError when memory runs out.
        except (MixedqError, RuntimeError, MemoryError, OSError) as failure:
            reporter.messages.warn(
                f"the plan could not be measured: {cause_of(failure)}. Use `mixedq eval`, or --no-measure to skip this."
            )
        return replace(plan, warnings=reporter.messages.warnings)

    def _measured(self, plan: Plan, reporter: Reporter) -> Plan:
        from vllm_mixedq.planner.evaluation.results import Subset, paired_ratio

        # A host that runs out of memory ends the process, and the plan with it.
        if not (estimate := self.estimate()).fits:
            raise MixedqError("; ".join(estimate.notes))
        uniform = best_uniform(reporter.problem, reporter.budget, plan._picks, reporter.solver)
        is_same = uniform is not None and (uniform.picks, uniform.types) == (plan._picks, plan.kv_cache)
        recipes = {"the plan": load_recipe(plan.recipe)}
        if uniform is not None and not is_same:
            recipes["the uniform scheme"] = load_recipe(yaml.safe_load(reporter.text([], uniform.picks, uniform.types)))
        windows = self._run.kl_windows(recipes, reporter.messages.say)
        own, other = Subset.of(windows[0], None), Subset.of(windows[-1], None)
        ratio, error = paired_ratio(windows[0], windows[-1]) if uniform else (None, None)
        text = "the model's own text" if self.data is None else data_name(self.data.source)
        line = f"measured KL on {self.size._replace(num_samples=len(windows[0]))} held out of {text}: "
        line += with_error(own.kl, own.kl_se)
        if uniform is None:
            line += "; no uniform scheme " + ("is as small" if reporter.budget.kind == "max-kl" else "meets the budget")
        elif is_same:
            line += f"; the plan is the best uniform scheme, {uniform.name}"
        else:
            line += f", against {other.kl:.3g} for the best uniform scheme, {uniform.name}"
            line += "" if ratio is None else f": a ratio of {with_error(ratio, error)}"
        if self.start.defaults.is_gptq:
            line += "; rounded by the fastest GPTQ, and `mixedq quantize` does better, with more text"
        if uniform and ratio is not None and error is not None and ratio > 1 + _SIGNIFICANT * error:
            reporter.messages.warn(
                f"on held-out text, {uniform.name} beats the plan, which has {with_error(ratio, error)} times its KL. "
                "Use that scheme, or plan again with a larger --num-calibration-samples."
            )
        return replace(
            plan,
            summary=[*plan.summary, line],
            measured_kl=own.kl,
            uniform_scheme=uniform.name if uniform else None,
            uniform_kl=other.kl if uniform else None,
            measured_ratio=ratio,
            measured_ratio_se=error,
        )


def unmeasured(plan: Plan) -> Plan:
    return replace(plan, summary=[*plan.summary, "not measured on held-out text: --measure does that"])
