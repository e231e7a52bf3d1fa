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
NOT_SERVED = {("gpt2", "fp8"), ("gpt2", "fp8 blocks"), ("bloom", "fp8 blocks"), ("falcon", "fp8 blocks")}
# It takes the zero points in the wrong order, and skips the head. Fake tensors cannot show wrong values.
MISREAD_BY_STOCK = {("llama4", "zero points"), ("cohere2", "head")}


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
    recipe = plan(source, bits=5.5, rounding="gptq", data=text, measure=False, **SAMPLES).recipe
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
    if (name, kind) in NOT_SERVED:
        pytest.skip("vLLM transposes or reorders this model's rows in a way that the scheme cannot follow")
    if kind == "fp8 blocks":
        # An expert of one block has one scale, which Transformers decodes by chance.
        source = write_popular(tmp_path / "source", name, moe_intermediate_size=256)
    if kind in RECIPES_FOR_EXPERTS and not any(unit.num_experts for unit in Model(source).units):
        pytest.skip("it has no experts")
    export = quantize(source, (RECIPES | RECIPES_FOR_EXPERTS)[kind], tmp_path / "out")
    assert why_h100_fails(export.folder, with_plugin=True) is None
    if (name, kind) in MISREAD_BY_STOCK:
        assert why_h100_fails(export.folder, with_plugin=False) is None and export.stock_refuses
    else:
        check_verdicts(export, why_h100_fails)
    if name not in NOT_ON_THE_HOST:
        assert served_error(export.folder) < SERVED_TOLERANCE


WITH_DRAFTS = ["deepseek_v3", "glm4_moe", "qwen3_5", "qwen3_5_moe"]


@pytest.mark.parametrize("kind", ["int4", "fp8", "both tables", "one layer"])
@pytest.mark.parametrize("model", [pytest.param(model, marks=pytest.mark.exhaustive) for model in WITH_DRAFTS])
def test_an_mtp_layer_loads_as_a_draft(model, kind, why_h100_fails, tmp_path):
    export = quantize(
        write_popular(tmp_path / "source", model), (RECIPES | RECIPES_FOR_EXPERTS)[kind], tmp_path / "out"
    )
    assert why_h100_fails(export.folder, with_plugin=True, draft=True) is None
    assert export.stock_refuses or why_h100_fails(export.folder, with_plugin=False, draft=True) is None


_WIDE = {"hidden_size": 512, "num_attention_heads": 8, "head_dim": 128, "num_hidden_layers": 1}
SHARED_SHAPES = {
    "even": ("qwen3", _WIDE | {"intermediate_size": 1024}),
    "narrow heads": ("qwen3", _WIDE | {"intermediate_size": 1024, "head_dim": 64, "num_key_value_heads": 4}),
    "uneven MLP": ("qwen3", _WIDE | {"intermediate_size": 768}),
    "uneven experts": ("qwen3_moe", _WIDE | {"moe_intermediate_size": 768}),
    "latent attention": ("deepseek_v32", {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 512}),
}


@pytest.mark.parametrize("scheme", ["int4_g128", "int3_g64", "fp8_block", "fp8_channel", "mxfp4"])
@pytest.mark.parametrize("shape", [pytest.param(shape, marks=pytest.mark.exhaustive) for shape in SHARED_SHAPES])
def test_stocks_verdict_is_right_at_each_tensor_parallel_size(shape, scheme, why_h100_fails, tmp_path):
    model, sizes = SHARED_SHAPES[shape]
    source = write_popular(tmp_path / "source", model, **sizes)
    for tp in (2, 4):
        export = quantize(source, scheme, tmp_path / str(tp), tp=tp)
        failure = why_h100_fails(export.folder, with_plugin=False, tp=tp)
        assert bool(failure) == bool(export.stock_refuses), (tp, failure or export.stock_refuses)
        if failure and all("--enable-expert-parallel" in reason for reason in export.stock_refuses.values()):
            assert why_h100_fails(export.folder, with_plugin=False, tp=tp, enable_expert_parallel=True) is None
