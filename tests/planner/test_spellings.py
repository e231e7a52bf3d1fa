"""The flags and arguments that vLLM's and llm-compressor's users type, beside the released ones."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.support.models import write_model
from vllm_mixedq import MixedqError, evaluate, explain, plan, quantize

LAYER = "model.layers.0.mlp.down_proj"
HUB_ID = "org/tiny"
COMMITS = {"main": "a" * 40, "wide": "b" * 40}


@pytest.fixture(scope="module")
def revisions(tmp_path_factory):
    """One model at two revisions, in the layout of the hub's cache. Their MLPs are 128 and 256 wide."""
    cache = tmp_path_factory.mktemp("hub")
    repository = cache / "models--org--tiny"
    (repository / "refs").mkdir(parents=True)
    folders = {}
    for (name, commit), width in zip(COMMITS.items(), (128, 256), strict=True):
        folders[name] = write_model(repository / "snapshots" / commit, num_hidden_layers=1, intermediate_size=width)
        (repository / "refs" / name).write_text(commit)
    return cache, folders


@pytest.fixture
def hub(revisions, monkeypatch):
    cache, folders = revisions
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folders


@pytest.fixture
def model(revisions):
    return revisions[1]["main"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--num-calibration-samples", 3, "--max-seq-length", 12],
        ["--windows", 3, "--length", 12],
        ["--num-calibration-samples", 3, "--windows", 3, "--max-seq-length", 12, "--length", 12],
    ],
)
def test_each_spelling_sets_the_samples(mixedq, model, text, tmp_path, flags):
    common = model, "--target", "sm80", "--data", text, *flags
    assert json.loads(mixedq("eval", *common, "--json")[1])["tokens"] == 3 * 11
    assert "3 x 12 tokens" in mixedq("plan", *common, "--bits", 5, "--menu", "int4_g32", "-o", tmp_path / "r.yaml")[1]
    assert mixedq("quantize", *common, "--recipe", "int4_g32", "--kv-scales", "-o", tmp_path / "out")[0] == 0
    assert "3 x 12 tokens" in (tmp_path / "out/mixedq_recipe.yaml").read_text()


@pytest.mark.parametrize(
    "flags", [["--tensor-parallel-size", 2], ["--tp", 2], ["--tp", 2, "--tensor-parallel-size", 2]]
)
def test_each_spelling_sets_the_tp_size(mixedq, model, flags):
    assert json.loads(mixedq("explain", model, "--layer", LAYER, "--json", *flags)[1])["tp"] == 2
    assert explain(model, layers=[LAYER], tensor_parallel_size=2).tp == 2
    assert explain(model, layers=[LAYER]).tp == 1


@pytest.mark.parametrize(
    ("command", "flag", "alias"),
    [
        *((command, "--tensor-parallel-size", "--tp") for command in (["explain"], ["tune"])),
        *(
            (command, *names)
            for command in (["eval"], ["plan", "--bits", 5, "-o", "r"], ["quantize", "--recipe", "fp8", "-o", "out"])
            for names in (("--num-calibration-samples", "--windows"), ("--max-seq-length", "--length"))
        ),
    ],
)
def test_spellings_that_disagree_are_refused(mixedq, model, tmp_path, monkeypatch, command, flag, alias):
    monkeypatch.chdir(tmp_path)
    code, out, error = mixedq(*command, model, flag, 4, alias, 2)
    assert (code, out) == (2, "") and f"{flag} 4 and {alias} 2 are two names for one setting" in error
    assert not list(tmp_path.iterdir())


def test_arguments_that_disagree_are_refused(model, tmp_path):
    for call in (
        lambda: explain(model, tensor_parallel_size=2, tp=1),
        lambda: evaluate(model, num_calibration_samples=2, windows=16),
        lambda: plan(model, bits=5, max_seq_length=8, length=256),
        lambda: quantize(model, "int4_g32", tmp_path / "out", num_calibration_samples=0, windows=64),
    ):
        with pytest.raises(MixedqError, match="they disagree"):
            call()


@pytest.mark.parametrize(
    ("command", "samples", "tokens"), [("plan", 8, 256), ("quantize", 160, 256), ("eval", 16, 512)]
)
def test_help_gives_the_defaults(mixedq, command, samples, tokens):
    words = " ".join(mixedq(command, "--help")[1].split())
    assert f"on (default {samples})" in words and f"each sample (default {tokens})" in words


def test_a_revision_picks_the_weights(mixedq, hub, text, tmp_path):
    common = "--target", "sm80", "--data", text, "--num-calibration-samples", 2, "--max-seq-length", 8

    def run(*model):
        out = tmp_path / "out"
        shutil.rmtree(out, ignore_errors=True)
        assert mixedq("quantize", *model, "--recipe", "int4_g32", "-o", out)[0] == 0
        planned = mixedq("plan", *model, *common, "--bits", 5, "--menu", "int4_g32", "-o", out / "r.yaml")[1]
        evaluation = json.loads(mixedq("eval", *model, *common, "--recipe", "int4_g32", "--json")[1])
        return (out / "model.safetensors").read_bytes(), planned.splitlines()[1], evaluation

    wide, main = run(HUB_ID, "--revision", "wide"), run(HUB_ID)
    assert wide == run(hub["wide"])
    assert all(one != other for one, other in zip(wide, main, strict=True))


def test_a_revision_has_its_own_tokenizer_and_text(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    for revision in ("wide", COMMITS["wide"], None):
        evaluate(HUB_ID, revision=revision, target="sm80", num_calibration_samples=1, max_seq_length=2)
    assert len(list(tmp_path.rglob("evaluation-2-0.json"))) == 2
    cache = Path(shutil.copytree(constants.HF_HUB_CACHE, tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    for path in cache.glob(f"*/snapshots/{COMMITS['wide']}/tokenizer*"):
        path.unlink()
    with pytest.raises(MixedqError, match="cannot load the tokenizer"):
        evaluate(HUB_ID, revision="wide", target="sm80", num_calibration_samples=1, max_seq_length=2)


@pytest.mark.slow
def test_explain_and_tune_build_the_revision(mixedq, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    wide, main = (explain(HUB_ID, target="sm80", revision=name).total_bytes for name in ("wide", None))
    assert main < wide == explain(hub["wide"], target="sm80").total_bytes
    recipe = "{weight: none, dynamic: {'+:.*down_proj': int4_g32}}"
    code, out, _ = mixedq("tune", HUB_ID, "--revision", "wide", "--recipe", recipe, "--tensor-parallel-size", 2)
    assert code == 0 and "int4_g32 128x128" in out


@pytest.mark.parametrize(
    "command",
    [["explain"], ["tune"], ["eval"], ["plan", "--bits", 5, "-o", "r"], ["quantize", "--recipe", "fp8", "-o", "out"]],
)
def test_a_revision_that_cannot_be_had_is_refused(mixedq, hub, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    code, _, error = mixedq(*command, hub["main"], "--revision", "main")
    assert code == 2 and "only a hub id has revisions" in error
    code, _, error = mixedq(*command, HUB_ID, "--revision", "absent")
    assert code == 2 and "at revision 'absent'" in error
