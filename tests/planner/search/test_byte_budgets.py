"""A budget in bytes plans everything that takes memory: the embedding, the head and MTP layers too."""

import pickle

import pytest

from tests.support.models import write_model
from tests.support.popular import write_popular
from vllm_mixedq import evaluate, explain, plan, quantize

VOCABULARY = "model.embed_tokens", "lm_head"


@pytest.fixture
def samples(text):
    return {"data": text, "windows": 8, "length": 64, "target": "sm80"}


@pytest.mark.parametrize(("model_type", "settings"), [("gemma2", {"final_logit_softcapping": 2.0}), ("granite", {})])
@pytest.mark.parametrize("name", VOCABULARY)
def test_the_damage_to_the_embedding_and_the_head_is_predicted(tmp_path, samples, model_type, settings, name):
    scaled = {"logits_scaling": 0.5, "embedding_multiplier": 4.0} if model_type == "granite" else {}
    source = write_model(tmp_path, model_type, tie_word_embeddings=False, **settings, **scaled)
    scores = plan(source, size="400KB", menu="int7_g32", measure=False, **samples)._problem.scores
    measured = evaluate(source, {"weight": "none", "dynamic": {f"+:{name}": "int7_g32"}}, **samples).kl
    assert scores.sensitivity[name]["int7_g32 rtn"] == pytest.approx(measured, rel=0.25)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_large_vocabulary_gives_up_bits_to_the_layers(tmp_path, samples, is_tied):
    source = write_model(tmp_path, "qwen3", vocab_size=2048, tie_word_embeddings=is_tied)
    size = plan(source, bits=3.5, measure=False, **samples).total_bytes
    planned = plan(source, size=size, measure=False, **samples)
    locked = plan(source, size=size, recipe={"ignore": list(VOCABULARY)}, measure=False, **samples)
    assert len({planned.schemes[name] for name in VOCABULARY}) == 1 or not is_tied
    assert {locked.schemes[name] for name in VOCABULARY} == {"none"}
    result = evaluate(source, planned.recipe, **samples)
    assert (
        result.total_bytes == planned.total_bytes == explain(source, planned.recipe, target="sm80").total_bytes <= size
    )
    assert result.kl < 0.1 * evaluate(source, locked.recipe, **samples).kl


def test_a_portable_plan_leaves_the_vocabulary_as_stored(dense, samples):
    planned = plan(dense, size="500KB", portable=True, measure=False, **samples)
    assert {planned.schemes[name] for name in VOCABULARY} == {"none"}


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5"])
def test_mtp_layers_get_schemes_of_their_own(tmp_path, samples, name):
    source = write_popular(tmp_path / "source", name)
    size = plan(source, bits=4.5, menu="int4_g32,int8_g32", measure=False, **samples).total_bytes
    planned = plan(source, size=size, menu="int4_g32,int8_g32", measure=False, **samples)
    drafts = [unit for unit in planned._problem.outline.units if unit.is_draft and not unit.is_protected]
    assert drafts and {planned.schemes[unit.name] for unit in drafts} <= {"int4_g32", "int8_g32"}
    assert quantize(source, planned.recipe, tmp_path / "out").total_bytes == pytest.approx(
        planned.total_bytes, rel=1e-3
    )


def test_a_plan_can_be_sent_to_another_process(dense, samples):
    planned = plan(dense, size="500KB", measure=False, **samples)
    assert pickle.loads(pickle.dumps(planned)) == planned
