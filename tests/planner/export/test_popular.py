"""The most used architectures, from their published files to an export that serves, with verdicts that are true."""

import pytest

from tests.support.loaders import SERVED_TOLERANCE, served_error, served_logprobs, why_transformers_fails
from tests.support.popular import ARCHITECTURES, write_popular
from tests.support.pretend_loading import pretend_h100
from vllm_mixedq import evaluate, plan, quantize
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.model.layerwise import Model

UNUSUAL = ("llama4", "qwen3_5_moe", "gemma4", "gpt_oss", "nemotron_h")
# They have Mamba layers, convolutions or sparse attention.
NOT_ON_THE_HOST = {"deepseek_v32", "glm_moe_dsa", "falcon_h1", "nemotron_h", "granitemoehybrid", "lfm2"}
NAMES = [
    pytest.param(name, marks=pytest.mark.slow if name in UNUSUAL else pytest.mark.exhaustive) for name in ARCHITECTURES
]
SAMPLES = {"num_calibration_samples": 4, "max_seq_length": 128}
_HEAD, _EMBEDDING = "lm_head|embed_out", "embed_tokens|embed_in|wte|word_embeddings|embeddings"
RECIPES = {
    "int4": "int4_g64",
    "zero points": "int4_g32_zp",
    "fp8": "fp8_channel",
    "fp8 blocks": "fp8_block",
    "head": {"weight": "int4_g64", "dynamic": {f"+:.*({_HEAD})$": "int8_g64"}},
    "both tables": {"weight": "int4_g64", "dynamic": {f"+:.*({_HEAD}|{_EMBEDDING})$": "int8_g64"}},
}
RECIPES_FOR_EXPERTS = {
    "mxfp4": "mxfp4",
    "no experts": {"weight": "int4_g64", "ignore": ["experts"]},
    "one layer": {"weight": "none", "dynamic": {r"+:(.*\.)?(layers|h)\.1\.": "int4_g64"}},
}


@pytest.fixture(scope="module")
def why_h100_fails():
    with pretend_h100() as load:
        yield load


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def source(name, tmp_path_factory):
    return write_popular(tmp_path_factory.mktemp("source"), name)


@pytest.fixture(scope="module")
def planned(source, text, tmp_path_factory):
    recipe = plan(source, bits=5.5, rounding="gptq", data=text, **SAMPLES).recipe
    return quantize(source, recipe, tmp_path_factory.mktemp("planned") / "out", data=text, **SAMPLES)


@pytest.fixture(scope="module")
def evaluation(source, planned, text):
    return evaluate(planned.folder, base=source, data=text, **SAMPLES)


def test_a_plan_is_quantized_and_does_less_damage_than_4_bits(source, planned, evaluation, text):
    assert 5 < planned.bits <= 5.5
    assert 0 < evaluation.kl < evaluate(source, "int4_g64", data=text, **SAMPLES).kl


def test_the_plugin_serves_it_with_the_perplexity_of_eval(name, source, planned, evaluation, text, why_h100_fails):
    assert why_h100_fails(planned.folder, with_plugin=True) is None
    if name not in NOT_ON_THE_HOST:
        samples = load_samples(Model(source), text, SampleSize(*SAMPLES.values()), held_out=True).tolist()
        perplexity = served_logprobs(planned.folder, samples).mean().neg().exp().item()
        assert perplexity == pytest.approx(evaluation.ppl, rel=0.005)


def check_verdicts(export, why_h100_fails):
    for failure, refusals in (
        (why_h100_fails(export.folder, with_plugin=False), export.stock_refuses),
        (why_transformers_fails(export.folder), export.transformers_refuses),
    ):
        assert bool(failure) == bool(refusals), failure or refusals


def test_both_verdicts_on_it_are_right(planned, why_h100_fails):
    check_verdicts(planned, why_h100_fails)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=pytest.mark.exhaustive) for kind in RECIPES | RECIPES_FOR_EXPERTS]
)
def test_other_recipes_are_served_and_get_the_right_verdicts(name, source, kind, why_h100_fails, tmp_path):
    if name == "gpt2" and kind.startswith("fp8"):
        pytest.skip("GPT-2's layers are exported only in packed types")
    if kind in RECIPES_FOR_EXPERTS and not any(unit.num_experts for unit in Model(source).units):
        pytest.skip("it has no experts")
    export = quantize(source, (RECIPES | RECIPES_FOR_EXPERTS)[kind], tmp_path / "out")
    assert why_h100_fails(export.folder, with_plugin=True) is None
    assert name in NOT_ON_THE_HOST or served_error(export.folder) < SERVED_TOLERANCE
    check_verdicts(export, why_h100_fails)
