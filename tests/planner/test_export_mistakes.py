"""The `mixedq quantize` command, and what it does with a mistake, a full disk or a kill."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.mixedq import CHECKPOINTS, edited_copy
from tests.support.models import write_model
from vllm_mixedq import MixedqError, quantize
from vllm_mixedq.planner import output_folder

KILLED_AFTER_ONE_SHARD = """
import os, signal, sys
from vllm_mixedq import quantize
from vllm_mixedq.planner import output_folder
save, output_folder.SHARD_BYTES = output_folder.save_file, 1000
output_folder.save_file = lambda *arguments: (save(*arguments), os.kill(os.getpid(), signal.SIGKILL))
quantize(sys.argv[1], "int4_g32", sys.argv[2])
"""


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_command_names_what_stock_vllm_refuses(mixedq, dense, tmp_path):
    recipe = "{weight: int4_g32, fused: split, dynamic: {'+:.*[02].self_attn.v_proj': {weight: int8_g32}}}"
    code, out, _ = mixedq("quantize", dense, "--recipe", recipe, "-o", tmp_path / "my model")
    assert code == 0 and "must have one scheme:\n    model.layers.{0,2}.self_attn.qkv_proj\n" in out
    assert f"vllm serve '{tmp_path}/my model' --quantization mixedq" in out
    code, _, err = mixedq("quantize", dense, "--recipe", recipe, "-o", tmp_path / "my model")
    assert code == 2 and "--force" in err


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ({"weight": "int4_g32", "hadamard": True}, {}, "q_proj' as int4_g32_hadamard.*rotation"),
        ("fp8_e5m2_channel", {}, "fp8_e5m2 weights in no form"),
        ("fp6_e2m3_g32", {}, "fp6_e2m3 weights in no form"),
        ("fp8_block_ue8m0", {}, "no ue8m0 scales"),
        ("none", {}, "quantizes no layer"),
        ("int4_g32", {"rounding": "awq"}, "unknown rounding"),
        ("int4_g32", {"data": __file__}, "--data would not be read"),
        ("int4_g32", {"fold": True}, "--rounding gptq"),
        ("int4_g32", {"rounding": "gptq", "data": __file__}, "too short"),
        ("int4_g32", {"rounding": "gptq", "data": os.devnull}, "holds no text"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(dense, tmp_path, recipe, options, message):
    with pytest.raises(MixedqError, match=message):
        quantize(dense, recipe, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_models_that_the_format_cannot_hold(tmp_path):
    split = {"fused": "split", "dynamic": {"+:.*v_proj": {"weight": "int4_g32"}}}
    for source, recipe, message in [
        (write_model(tmp_path / "gpt2", "gpt2"), "int4_g32", "transposed"),
        (write_model(tmp_path / "phi3", "phi3"), split, "one tensor on disk"),
        (CHECKPOINTS / "gptq_int4_act_order", "stored", "act-order"),
    ]:
        with pytest.raises(MixedqError, match=message):
            quantize(source, recipe, tmp_path / "out")


def test_activations_that_overflow_are_named(dense, text, tmp_path):
    name = "model.layers.1.post_attention_layernorm.weight"
    source = edited_copy(dense, tmp_path / "source", lambda tensors: tensors[name].fill_(1e30))
    with pytest.raises(MixedqError, match="decoder layer 1"):
        quantize(source, "int4_g32", tmp_path / "out", rounding="gptq", data=text, windows=2, length=16)
    assert list(tmp_path.iterdir()) == [source]


def test_force_replaces_the_model_and_nothing_else(dense, tmp_path, monkeypatch):
    out = tmp_path / "out"
    out.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(output_folder, "SHARD_BYTES", 100_000)
        quantize(dense, "int8_g32", out)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    for source, output, force, message in [
        (dense, out, False, "already exists"),
        (out, out, True, "being read"),
        (dense, out / "notes.txt", True, "is a file"),
        (dense, out / "notes.txt" / "below", True, "cannot write"),
    ]:
        with pytest.raises(MixedqError, match=message):
            quantize(source, "int4_g32", output, force=force)
    assert contents(out) == before
    quantize(dense, "int4_g32", out, force=True)
    assert contents(out) == contents(quantize(dense, "int4_g32", tmp_path / "fresh").folder) | {
        Path("notes.txt"): b"mine"
    }


def test_a_full_disk_keeps_the_old_model(dense, tmp_path, monkeypatch):
    out = quantize(dense, "int8_g32", tmp_path / "out").folder
    before = contents(tmp_path)

    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save = output_folder.save_file
    for module, name, stand_in, message in [
        (shutil, "disk_usage", lambda _: SimpleNamespace(free=1), "0 are free"),
        (output_folder, "save_file", lambda tensors, path, _: save(tensors, path / "nowhere"), "cannot write"),
        (os, "fsync", fail, "No space left"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(module, name, stand_in)
            for folder in (out, tmp_path / "new"):
                with pytest.raises(MixedqError, match=message):
                    quantize(dense, "int4_g32", folder, force=True)
        assert contents(tmp_path) == before and list(tmp_path.iterdir()) == [out]


def test_two_runs_cannot_share_a_folder(dense, tmp_path):
    with output_folder.OutputFolder(tmp_path / "out", 0), pytest.raises(MixedqError, match="another run"):
        quantize(dense, "int4_g32", tmp_path / "out")


@pytest.mark.slow
def test_a_kill_leaves_no_model_and_the_next_run_cleans_up(dense, tmp_path):
    run = subprocess.run([sys.executable, "-c", KILLED_AFTER_ONE_SHARD, dense, tmp_path / "out"])
    assert run.returncode == -signal.SIGKILL and list(tmp_path.rglob("1.partial"))
    assert not (tmp_path / "out").exists() and not list(tmp_path.rglob("config.json"))
    assert [quantize(dense, "int4_g32", tmp_path / "out").folder] == list(tmp_path.iterdir())
    assert not list(tmp_path.rglob("*.partial"))
