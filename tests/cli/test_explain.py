import json
import shlex
import subprocess
import sys

import pytest

from tests.support.models import write_model
from vllm_mixedq import __version__

Q = "model.layers.1.self_attn.q_proj"
RECIPE = r"""
ignore: [model.layers.2, model.layers.99]
dynamic:
  '+:.*\.v_proj': {weight: fp8_channel}
  '+:.*\.1\.self_attn\.v_proj': {weight: mxfp4}
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "recipe.yaml").write_text(RECIPE)
    return write_model(folder, num_hidden_layers=6)


def test_version(mixedq):
    assert mixedq("--version") == (0, f"mixedq {__version__}\n", "")


def test_the_table_folds_like_layers(mixedq, model):
    code, out, _ = mixedq("explain", model, "--recipe", f"{model}/recipe.yaml", "--target", "sm80")
    rows = [line.split() for line in out.splitlines()]
    assert code == 0
    assert ["model.layers.{0-1,3-5}.self_attn.qkv_proj", "none", "fp8_channel", "none"] in [row[:4] for row in rows]
    assert "fallback in 5 layers: fp8_block: promoted to fp8_channel, to match v_proj" in out
    assert "line 2, at ignore > item 2: 'model.layers.99' matches no layer" in out
    assert r"it is shadowed by '+:.*\.v_proj'" in out
    assert "A100 80GB" in out
    assert "in prefill (estimate for A100 80GB)" in out


def test_json_has_the_promised_fields(mixedq, model):
    _, out, _ = mixedq("explain", model, "--recipe", f"{model}/recipe.yaml", "--target", "sm80", "--json")
    report = json.loads(out)
    layer = next(layer for layer in report["layers"] if layer["name"] == "model.layers.1.mlp.gate_up_proj")
    assert layer | {"why": None, "speed": None} == {
        "name": "model.layers.1.mlp.gate_up_proj",
        "shards": ["model.layers.1.mlp.gate_proj", "model.layers.1.mlp.up_proj"],
        "rule": None,
        "stored": "none",
        "weight": "fp8_block",
        "input": "none",
        "kernel": "marlin",
        "decode_time": None,
        "fallbacks": ["fp8_g128: SM80 has no FP8 tensor cores"],
        "bytes": 2 * (256 * 128 + 2 * 4),
        "why": None,
        "why_stock": None,
        "speed": None,
    }
    assert (layer["speed"]["shape"], layer["speed"]["is_shape_assumed"]) == ([512, 128], False)
    assert layer["speed"]["decode"]["is_estimate"] and layer["speed"]["prefill"]["tokens"] == 1024
    assert report["estimated_for"] == "A100 80GB" and report["estimated_decode_speedup"] > 1
    assert report["target"] == "sm80"
    assert report["unused_rules"] == ["model.layers.99", r"+:.*\.1\.self_attn\.v_proj"]
    assert report["total_bytes"] == sum(layer["bytes"] for layer in report["layers"]) + report["other_bytes"]
    a100 = report["cards"][0]
    assert 36 * 2**30 > a100["kv_cache_bytes"] > 35 * 2**30
    assert a100["kv_cache_tokens"] == pytest.approx(a100["kv_cache_bytes"] / (6 * 2 * 2 * 32 * 2), abs=128)


def test_a_deployment_that_fits_gets_its_memory_and_its_serve_line(mixedq, model):
    recipe = "{kv_cache: {\n  default: int8_per_token_head,\n  0-1: none}}"
    code, out, _ = mixedq("explain", model, "--recipe", recipe, "--gpu", "RTX 4090", "--context", 512, "--users", 16)
    assert code == 0 and "KV cache: {default: int8_per_token_head, 0-1: none}" in out
    assert "It fits: 16 users at 512 tokens on RTX 4090. There is room for" in out
    assert "assumed; set with --overhead" in out
    words = shlex.split(next(line for line in out.splitlines() if "vllm serve" in line))
    assert words[2] == model and json.loads(words[6]) == {"kv_cache": {"default": "int8_per_token_head", "0-1": "none"}}


def test_a_deployment_that_does_not_fit_gets_the_nearest(mixedq, model):
    flags = "--gpu", "cpu:8MiB", "--max-model-len", 512, "--users", 16, "--overhead", 0, "--json"
    report = json.loads(mixedq("explain", model, *flags)[1])
    found = report["deployment"]
    assert (found["fits"], found["serve"], found["weight_bytes"]) == (False, None, report["total_bytes"])
    assert found["max_users"] == (8 * 2**20 - report["total_bytes"] - 64 * 1536) // (512 * 1536)
    assert found["nearest"][0] == f"--gpu cpu:8MiB --context 512 --users {found['max_users']} --overhead 0B"


def test_one_layer_says_which_rule_won_and_why(mixedq, model):
    _, out, _ = mixedq("explain", model, "--recipe", f"{model}/recipe.yaml", "--layer", Q.replace("q_", "v_"))
    assert r"'+:.*\.v_proj' (" in out and "line 4, at dynamic" in out and "is the first rule to match" in out
    assert r"'+:.*\.1\.self_attn\.v_proj' matches too, but it is shadowed" in out


def test_a_named_layers_speed_is_estimated_for_its_shape_or_a_typical_one(mixedq, model, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    flags = "--recipe", "int4_g128", "--target", "sm90", "--layer", Q
    (known,) = json.loads(mixedq("explain", model, *flags, "--tp", 2, "--json")[1])["layers"]
    assert (known["speed"]["shape"], known["speed"]["is_shape_assumed"]) == ([128, 128], False)
    out = mixedq("explain", tmp_path, *flags)[1]
    assert "(estimate for H100 80GB, at a typical size" in out and "warning" not in out


def test_slow_layers_share_one_warning_that_names_the_fix(mixedq, model):
    recipe = '{weight: int4_g64, dynamic: {"+:.*down_proj": {kernel: reference}}}'
    report = json.loads(mixedq("explain", model, "--recipe", recipe, "--target", "sm80", "--json")[1])
    (warning,) = [line for line in report["warnings"] if "wider scheme" in line]
    assert "in 6 layers, such as model.layers.0.mlp.down_proj: int4_g64 on reference" in warning
    assert warning.endswith("(estimate for A100 80GB), so remove `kernel`.")


def test_named_layers_need_only_a_config_and_import_no_torch(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    command = [sys.executable, "-X", "importtime", "-c", "from vllm_mixedq.cli.main import main; main()"]
    run = subprocess.run(
        [*command, "explain", tmp_path, "--json", "--layer", "lm_head", "--layer", Q], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "regex" in imported and not imported & {"torch", "vllm", "triton", "numpy"}
    found = [(layer["name"], layer["weight"], layer["bytes"]) for layer in json.loads(run.stdout)["layers"]]
    assert found == [("lm_head", "none", None), (Q, "fp8_block", None)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--recipe", "nowhere.yaml"], "cannot read nowhere.yaml"),
        (["--target", "sm60"], "unknown target 'sm60'"),
        (["--gpu", "h1000"], "unknown card 'h1000'. Did you mean h100"),
        (["--gpu", "h100", "--context", "513"], "takes at most 512 tokens"),
        (["--gpu", "h100", "--context", "8", "--layer", Q], "--layer builds no model"),
        (["--users", "8"], "--users needs --gpu"),
        (["--expert-parallel"], "has none"),
        (["--tp", "0"], "must be at least 1"),
        (["--tp", "3"], "3 ranks cannot share"),
        (["--recipe", "{strict: true}", "--target", "sm80"], "`strict` forbids"),
    ],
)
def test_a_mistake_exits_2_with_one_message(mixedq, model, arguments, message):
    code, out, error = mixedq("explain", model, *arguments)
    assert (code, out) == (2, "")
    assert error.splitlines()[-1].startswith("error: ") and message in error and "Traceback" not in error


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "cannot read"),
        ("{", "invalid JSON"),
        ('{"model_type": "nonesuch"}', "vLLM cannot build"),
        ('{"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "hidden_size": "wide"}', "vLLM cannot build"),
        ('{"model_type": "mine", "auto_map": {"AutoConfig": "own.Config"}}', "pass --trust-remote-code"),
    ],
)
def test_a_model_that_cannot_be_built(mixedq, tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code, _, error = mixedq("explain", tmp_path)
    assert code == 2 and message in error
    assert not (tmp_path / "ran").exists()
