"""`plan --gpu`: one budget for the weights and the KV cache."""

import json
import shlex
import shutil

import pytest
import torch

from tests.support.engines import start_engine
from tests.support.models import write_model
from tests.support.popular import write_popular
from vllm_mixedq import MixedqError, evaluate, explain, plan, quantize
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.model.layerwise import Model

CONTEXT, USERS = 128, 16
# A 16-bit cache for these users is 2 MiB, and the 16-bit weights are 1.3 MiB.
TIGHT = {"gpu": "cpu:1.25MiB", "context": CONTEXT, "users": USERS, "overhead": 0}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("source"), "qwen3", num_hidden_layers=4)


@pytest.fixture
def samples(text):
    return {"data": text, "windows": 8, "length": CONTEXT - 1}


def test_the_plan_fits_and_beats_any_one_cache_type(source, samples):
    planned = plan(source, **TIGHT, **samples)
    assert len(set(planned.kv_cache.values())) > 1
    assert explain(source, planned.recipe, **TIGHT).deployment.fits
    measured = evaluate(source, planned.recipe, target="cpu", **samples)
    assert measured.kv_cache == planned.recipe["kv_cache"]
    assert planned.predicted_kl == pytest.approx(measured.kl, rel=0.25)
    assert planned.measured_kl == pytest.approx(measured.kl, rel=0.25)
    assert planned.measured_ratio < 1 and "with a KV cache in" in planned.uniform_scheme
    for name in ("nvfp4", "int4_per_token_head"):
        uniform = plan(source, recipe={"kv_cache": name}, **TIGHT, **samples)
        assert set(uniform.kv_cache.values()) == {name} and uniform.predicted_kl > planned.predicted_kl


def test_a_portable_plan_is_compared_with_the_one_for_the_same_card(source, samples):
    portable, free = (plan(source, portable=one, **TIGHT, **samples) for one in (True, False))
    (line,) = (line for line in portable.summary if line.startswith("--portable costs"))
    assert float(line.split()[-1]) == pytest.approx(free.predicted_kl, rel=0.01)
    assert free.recipe["fused"] == "split" and "fused" not in portable.recipe


@pytest.mark.parametrize("name", ["gemma4", "deepseek_v3", "gpt2", "falcon_h1"])
def test_the_damage_to_the_cache_is_predicted(tmp_path, text, name):
    # The prediction does not foresee a router's choices, so DeepSeek's layers are all dense here.
    folder = write_popular(tmp_path, name, **{"first_k_dense_replace": 2} if name == "deepseek_v3" else {})
    samples = {"data": text, "windows": 8, "length": 48}
    recipe = {"kv_cache": "fp8", "dynamic": {"+:.*": "none"}}
    planned = plan(folder, recipe=recipe, gpu="cpu:8GiB", context=48, **samples)
    assert planned.predicted_kl == pytest.approx(evaluate(folder, recipe, **samples).kl, rel=0.5)


def test_a_no_names_deployments_that_do_fit(mixedq, source, text, tmp_path):
    with pytest.raises(MixedqError, match="These fit") as failure:
        plan(source, **TIGHT | {"users": 64}, menu="int4_g64,int8_g64", data=text)
    nearest = str(failure.value).partition("These fit:\n")[2].splitlines()
    assert len(nearest) > 1
    for flags in nearest:
        arguments = *shlex.split(flags), "--menu", "int4_g64,int8_g64", "--data", text, "--length", 32, "--force"
        assert mixedq("plan", source, *arguments, "-o", tmp_path / "recipe.yaml")[0] == 0


def test_a_dry_run_needs_only_the_config(mixedq, source, tmp_path):
    shutil.copy(f"{source}/config.json", tmp_path)
    flags = "--gpu", "cpu:1.25MiB", "--context", CONTEXT, "--overhead", 0

    def answer(folder, *flags):
        return json.loads(mixedq("plan", folder, *flags, "--dry-run", "--json")[1])

    alone, whole = answer(tmp_path, *flags, "--users", USERS), answer(source, *flags, "--users", USERS)
    assert alone["fits"] and 0 < alone["weight_bytes"] + alone["kv_cache_bytes"] <= 1.25 * 2**20
    assert whole["run"]["seconds"] > 0 and whole | {"run": None} == alone
    assert not answer(tmp_path, *flags, "--users", 64)["fits"]
    for folder in (tmp_path, source):
        assert answer(folder, "--size", "400KB")["bits"] == pytest.approx(4.8, abs=0.3)
        assert not answer(folder, "--size", "100KB")["fits"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 4}, "give one budget"),
        ({"context": 1024}, "at most 512 tokens"),
        ({"strategy": "snr"}, "predicts no KL"),
        ({"gpu": "rtx409"}, "Did you mean"),
        ({"users": 64}, "does not fit"),
    ],
)
def test_a_mistake_is_named_before_any_scoring(source, options, message):
    with pytest.raises(MixedqError, match=message):
        plan(source, **TIGHT | options)


def test_latent_attention_is_planned_with_one_type_and_told_so(tmp_path, text):
    said = []
    options = {"gpu": "sm90:1GiB", "overhead": 0, "context": 64, "tp": 2, "expert_parallel": True, "say": said.append}
    planned = plan(write_popular(tmp_path, "deepseek_v3"), data=text, menu="int8_g32", rounding="gptq", **options)
    assert len(set(planned.kv_cache.values())) == 1 and any("one cache type" in line for line in said)
    export, serve = planned.serve_command("my recipe.yaml").split(" && ")
    assert export.endswith("--recipe 'my recipe.yaml' -o export") and serve.startswith("vllm serve export ")
    assert "--tensor-parallel-size 2 --enable-expert-parallel" in serve


def test_the_plot_scores_shorter_contexts(source, samples, tmp_path):
    planned = plan(source, **TIGHT, **samples)
    planned.plot(tmp_path / "plan.svg")
    assert "tokens of context" in (tmp_path / "plan.svg").read_text()
    scores = planned._problem.scores.sensitivity["kv_cache.0"]
    assert 0 < scores["nvfp4 at 7 tokens"] != scores["nvfp4 at 31 tokens"] != scores["nvfp4"]


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["mse", "gptq"])
def test_the_serve_line_holds_every_user_and_gives_evals_perplexity(source, samples, tmp_path, monkeypatch, rounding):
    from vllm import SamplingParams
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    monkeypatch.chdir(tmp_path)
    planned = plan(source, rounding=rounding, **TIGHT, **samples)
    planned.save("recipe.yaml")
    if rounding == "gptq":
        quantize(source, "recipe.yaml", "export", **samples)
        expected = evaluate("export", base=source, **samples)
    else:
        expected = evaluate(source, "recipe.yaml", **samples)
    _, _, model, *flags = shlex.split(planned.serve_command("recipe.yaml").split(" && ")[-1])
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    defaults = vars(parser.parse_args([]))
    given = {name: value for name, value in vars(parser.parse_args(flags)).items() if value != defaults[name]}
    prompts = load_samples(Model(source), samples["data"], SampleSize(8, CONTEXT - 1)).tolist()
    # In bfloat16, a fair share of the keys would round to other 4-bit codes than in `eval`'s float32.
    with start_engine(model, **given, dtype="float16", enable_prefix_caching=False) as llm:
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        monkeypatch.setattr(scheduler, "_preempt_request", None)
        filling = SamplingParams(max_tokens=CONTEXT - 1, ignore_eos=True)
        outputs = llm.generate([{"prompt_token_ids": [user]} for user in range(USERS)], filling, use_tqdm=False)
        assert [len(output.outputs[0].token_ids) for output in outputs] == [CONTEXT - 1] * USERS
        reading = SamplingParams(max_tokens=1, prompt_logprobs=0)
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], reading, use_tqdm=False)
    logprobs = [next(iter(entry.values())).logprob for output in outputs for entry in output.prompt_logprobs[1:]]
    assert torch.tensor(logprobs).mean().neg().exp().item() == pytest.approx(expected.ppl, rel=0.005)
