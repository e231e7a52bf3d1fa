from unittest import mock

import pytest
import torch

from vllm_mixedq import compare, plan
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.model import memory
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.search import held_out
from vllm_mixedq.planner.search.budgets import Budget
from vllm_mixedq.planner.search.problem import AllocationProblem
from vllm_mixedq.planner.search.uniform import best_uniform

SIZES = {"target": "sm80", "windows": 6, "length": 24}
MENU = "int3_g128,int4_g128,int4_g32,int5_g128,int8_channel"


@pytest.fixture(scope="module")
def common(text, tmp_path_factory):
    return SIZES | {"data": text, "menu": MENU, "scores": tmp_path_factory.mktemp("scores") / "scores.json"}


def test_a_first_plan_is_measured_as_eval_would_and_a_second_says_that_it_is_not(dense, tmp_path):
    notes, options = [], SIZES | {"bits": 4.5, "menu": MENU, "scores": tmp_path / "scores.json"}
    with_it, without = (plan(dense, **options, dry_run=True, measure=measure).run for measure in (None, False))
    assert with_it.seconds > without.seconds
    first, second = plan(dense, **options, say=notes.append), plan(dense, **options)
    uniform, planned = compare(dense, ["int4_g32", first.recipe], baseline=None, **SIZES).rows
    assert first.uniform_scheme == "int4_g32" and any("of it is measuring the plan" in note for note in notes)
    measured = first.measured_kl, first.uniform_kl, first.measured_ratio, first.measured_ratio_se
    assert measured == pytest.approx((planned.kl, uniform.kl, planned.ratio, planned.ratio_se))
    assert all(f"{value:.3g}" in first.summary[-1] for value in measured[:3]) and not first.warnings
    assert (second.text, second.measured_kl) == (first.text, None) and "--measure" in second.summary[-1]


def test_a_plan_for_gptq_is_measured_with_it(dense, text):
    # The text is too short for GPTQ's 32 samples, so both plans are scored on 8.
    options = {"bits": 4.5, "menu": "int4_g32", "data": text, "length": 251, "target": "sm80"}
    clipped, fitted = (plan(dense, rounding=rounding, measure=True, **options) for rounding in ("clip", "gptq"))
    # Rounded at load, the two would be the same model.
    assert fitted.measured_kl < 0.9 * clipped.measured_kl and "`mixedq quantize` does better" in fitted.summary[-1]


def test_a_plan_that_read_no_text_is_measured_if_asked(dense):
    found = plan(dense, bits=4.5, menu=MENU, strategy="snr", measure=True, **SIZES)
    assert found.measured_kl > 0 and "6 x 24 tokens held out of the model's own text" in found.summary[-1]


def test_the_samples_of_the_data_share_no_passage_with_the_scoring(dense, text, common):
    with mock.patch.object(held_out, "at_the_head", wraps=held_out.at_the_head) as calls:
        plan(dense, bits=4.5, measure=True, **common)

    def passages(samples):
        return set(map(tuple, samples.unfold(1, 6, 1).flatten(0, 1).tolist()))

    tokens = calls.call_args.kwargs["tokens"]
    assert tokens.shape == (6, 24) == tokens.unique(dim=0).shape
    assert passages(tokens).isdisjoint(passages(load_samples(Model(dense), text, SampleSize(6, 24))))


@pytest.mark.parametrize(("shift", "expected"), [(0, True), (5, True), (-16, True), (20, False), (-25, False)])
def test_samples_overlap_if_they_are_cut_from_one_passage(shift, expected):
    assert held_out.overlap(list(range(20)), list(range(shift, shift + 20))) is expected


def test_the_best_uniform_scheme_meets_each_kind_of_budget(dense, common):
    def best(budget, **options):
        found = plan(dense, **{budget.kind.replace("-", "_"): budget.amount}, measure=False, **common | options)
        uniform = best_uniform(found._problem, budget, found._picks, None)
        return found, uniform, uniform and found._problem.resolved(uniform.picks)

    assert [best(Budget("bits", bits))[1].name for bits in (4.125, 4.49, 5.2)] == ["int4_g128"] * 2 + ["int5_g128"]
    found, uniform, _ = best(Budget("max-kl", plan(dense, bits=5, measure=False, **common).predicted_kl))
    assert uniform.name == "int4_g32"
    assert best(Budget("size", found.total_bytes))[1].name == "int5_g128 (the embedding and the head too)"
    _, uniform, resolved = best(Budget("bits", 5.5), recipe={"ignore": ["layers.0.mlp.down_proj"]})
    assert uniform.name == "int4_g32" and resolved["model.layers.0.mlp.down_proj"][0].weight is None
    found, uniform, _ = best(Budget("speedup", 1.0))
    assert found._problem.spent(Budget("speedup", 1.0), uniform.picks) >= 1


def test_a_plan_that_is_uniform_or_has_no_uniform_rival_says_so(dense, common):
    same = plan(dense, bits=9, measure=True, **common)
    assert same.measured_ratio == 1 and "the plan is the best uniform scheme, int8_channel" in same.summary[-1]
    with mock.patch("vllm_mixedq.planner.search.measurement.best_uniform", return_value=None):
        alone = plan(dense, bits=4.5, measure=True, **common)
    assert alone.measured_kl > 0 and alone.uniform_kl is None and "no uniform scheme meets" in alone.summary[-1]


def test_a_plan_from_misleading_scores_gets_a_warning(dense, common):
    def damage(problem, unit, candidate, real=AllocationProblem._damage):
        return real(problem, unit, candidate) * (1e-4 if ".0." in unit else 1)

    with mock.patch.object(AllocationProblem, "_damage", damage):
        found = plan(dense, bits=4.5, measure=True, **common)
    assert found.measured_ratio > 1.5 and "int4_g32 beats the plan" in found.warnings[-1]


def test_a_failure_to_measure_keeps_the_plan(dense, text, common, tmp_path, mixedq):
    expected = plan(dense, bits=4.5, measure=False, **common).text
    for failure, words in (
        (mock.patch.object(Model, "advance", side_effect=torch.OutOfMemoryError("out of memory")), "out of memory"),
        (mock.patch.object(memory, "free_memory", return_value=memory.FreeMemory(1)), "more than can be used"),
    ):
        with failure:
            found = plan(dense, bits=4.5, measure=True, **common)
        assert (found.text, found.measured_kl) == (expected, None) and words in found.warnings[-1]
    (short := tmp_path / "short.txt").write_text(text.read_text()[:150])
    flags = ["--bits", 4.5, "--menu", MENU, "--data", short, "--windows", 6, "--length", 24, "--force"]
    code, _, err = mixedq("plan", dense, *flags, "-o", tmp_path / "recipe.yaml")
    assert code == 0 and "too short to hold any text out" in err and (tmp_path / "recipe.yaml").exists()
    _, out, err = mixedq("plan", dense, *flags, "-o", tmp_path / "recipe.yaml", "--no-measure")
    assert "not measured" in out and "too short" not in err
