import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import generate
from tests.support.mixedq import CHECKPOINTS, as_fp8_checkpoint, edited_copy, fp8_rounded, reference_with, serve
from tests.support.models import load_reference, write_model
from vllm_mixedq import evaluate, explain
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.schemes.targets import CPU

SIZES = {"windows": 3, "length": 24}
FLAGS = ["--windows", 3, "--length", 24]


@torch.no_grad()
def log_probabilities(model, tokens):
    return model(tokens).logits[:, :-1].log_softmax(-1)


def test_every_figure_equals_one_computed_without_the_package(dense, text, mixedq):
    code, out, _ = mixedq(
        "eval", dense, "--recipe", "fp8_channel", "--target", "sm80", "--data", text, *FLAGS, "--json"
    )
    result = json.loads(out)
    weights = {name[:-7]: w for name, w in load_file(f"{dense}/model.safetensors").items() if "_proj." in name}
    tokens = load_samples(Model(dense), text, SampleSize(3, 24))
    log_p = log_probabilities(load_reference(dense), tokens)
    rounded = {name: fp8_rounded(weight, 1, weight.shape[1]) for name, weight in weights.items()}
    log_q = log_probabilities(reference_with(dense, rounded), tokens)
    kl = (log_p.exp() * (log_p - log_q)).sum(-1).mean(-1)
    expected = {
        "kl": kl.mean(),
        "kl_se": kl.std() / 3**0.5,
        "top1": (log_p.argmax(-1) == log_q.argmax(-1)).float().mean(),
        "ppl": (-log_q.gather(2, tokens[:, 1:, None]).mean()).exp(),
        "base_ppl": (-log_p.gather(2, tokens[:, 1:, None]).mean()).exp(),
        "bits": 8 + 32 * sum(map(len, weights.values())) / sum(weight.numel() for weight in weights.values()),
    }
    assert code == 0
    assert {key: result[key] for key in expected} == pytest.approx({k: float(v) for k, v in expected.items()}, rel=2e-3)


def test_it_agrees_with_the_engine(dense, text):
    recipe = {
        "target": "sm90",
        "weight": "int8_channel",
        "dynamic": {r"+:.*\.[qo]_proj": "int3_g32_zp", r"+:.*down": {"weight": "int4_g64", "input": "fp8_token"}},
        "fused": "split",
    }
    tokens = load_samples(Model(dense), text, SampleSize(3, 24))
    with serve(dense, recipe, dtype="float16", max_logprobs=-1) as llm:
        outputs = [generate(llm, row, max_tokens=1, prompt_logprobs=-1, detokenize=False) for row in tokens.tolist()]
    log_q = torch.tensor(
        [[[at[n].logprob for n in range(len(at))] for at in out.prompt_logprobs[1:]] for out in outputs]
    )
    log_p = log_probabilities(load_reference(dense), tokens)
    served = (log_p.exp() * (log_p - log_q)).sum(-1).mean(-1)
    result = evaluate(dense, recipe, data=text, **SIZES)
    assert result.kl_windows == pytest.approx(served.tolist(), rel=0.02)
    assert result.total_bytes == explain(dense, recipe).total_bytes
    promoted = evaluate(dense, recipe | {"fused": "promote"}, data=text, **SIZES)
    assert promoted.kl != pytest.approx(served.mean().item(), rel=0.1)


def test_the_target_decides_whether_inputs_are_quantized(dense, text):
    with_inputs, without = (evaluate(dense, "fp8_block", target=sm, data=text, **SIZES).kl for sm in ("sm90", "sm80"))
    assert with_inputs > 1.5 * without


def test_a_quantized_checkpoint_scores_as_the_recipe_that_made_it(dense, text, tmp_path):
    stored = as_fp8_checkpoint(dense, tmp_path / "fp8", block=(128, 128))
    on_disk = evaluate(stored, base=dense, target="sm90", data=text, **SIZES)
    online = evaluate(dense, "fp8_block", target="sm90", data=text, **SIZES)
    assert (on_disk.kl, on_disk.bits) == pytest.approx((online.kl, online.bits), rel=1e-3)


@pytest.mark.parametrize("name", ["gptq_int4_act_order", "awq_int4_gemm", "ct_mixed", "ct_nvfp4", "modelopt_mixed"])
def test_real_formats_load_the_values_that_their_own_libraries_give(name):
    model = Model(CHECKPOINTS / name)
    model.plans = model.resolve(model.resolver(load_recipe(None), CPU))
    model.load_all()
    expected = load_file(CHECKPOINTS / name / "expected/values.st")
    del expected["token_ids"], expected["logprobs"]
    held = {matrix.name: matrix.weight[::16].cpu() for matrix in model.plans}
    torch.testing.assert_close({name: held[name] for name in expected}, expected, rtol=1e-6, atol=0)


def test_mistakes_are_named(dense, text, tmp_path, mixedq):
    def overflow(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"] *= 1e25
        tensors["model.layers.1.mlp.gate_proj.weight"] *= 1e25

    (tmp_path / "empty.txt").touch()
    for arguments, message in (
        ([as_fp8_checkpoint(dense, tmp_path / "fp8")], "Give the 16-bit model as --base"),
        ([dense, "--base", write_model(tmp_path / "other", vocab_size=384)], "cannot be compared"),
        ([edited_copy(dense, tmp_path / "big", overflow), "--recipe", "none"], "first appears in decoder layer 1"),
        ([dense, "--data", tmp_path / "empty.txt"], "empty.txt"),
        ([dense, "--windows", 1000], "too short"),
        ([tmp_path], "config.json"),
    ):
        code, out, err = mixedq("eval", "--data", text, *FLAGS, *arguments)
        assert (code, out) == (2, "")
        assert message in err
