"""What is cached of a model is keyed on every byte that it depends on, and a large file is read once."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from tests.support.hub import MODEL, cache_config_and_weights, serving_hub
from vllm_mixedq import CheckpointError, MixedqError, plan
from vllm_mixedq.planner.export.folder.companions import companion_files
from vllm_mixedq.planner.model.source import file_hashes
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.planner.model.source.fingerprint import content_fingerprint, copy_fingerprint, text_fingerprint

RELEASED = Path(__file__).parents[3] / "released/stored"
NO_DATA = {"bits": 6, "menu": "int4_g32,int8_channel", "strategy": "snr", "target": "sm80"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


@pytest.fixture
def source(dense, tmp_path):
    return Path(shutil.copytree(dense, tmp_path / "source"))


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are hashed, with every file taken to be large and old enough to remember."""
    names, sha256 = [], file_hashes._sha256
    monkeypatch.setattr(file_hashes, "MIN_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(file_hashes, "SETTLED_NS", -(10**9))
    monkeypatch.setattr(file_hashes, "_sha256", lambda path, *rest: names.append(path.name) or sha256(path, *rest))
    return names


def flip_last_weight(folder):
    """Change one bit, which no sample of the file holds."""
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-20002, os.SEEK_END)
        (byte,) = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


def keys(folder):
    files = ModelFiles(folder, trust_remote_code=True)
    return {content_fingerprint(files), text_fingerprint(files, 1)}


def test_every_edit_that_matters_changes_the_keys_and_no_other(source, tmp_path):
    (source / "processor_config.json").write_text(json.dumps({"auto_map": {"AutoProcessor": "own.Processor"}}))
    (source / "own.py").write_text("from .layers import Layer")
    (source / "additional_chat_templates").mkdir()
    edited = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
    for name in (*edited, "additional_chat_templates/tools.jinja", "own.py", "layers.py"):
        before = keys(source)
        with (source / name).open("a") as file:
            file.write("\n")
        assert keys(source).isdisjoint(before), name
    before = keys(source)
    for name in ("README.md", "scores.json", "recipe.yaml", "my_script.py"):
        (source / name).write_text("mine")
    assert keys(shutil.copytree(source, tmp_path / "copy")) == before


def test_a_file_is_read_again_only_once_it_changes_even_with_its_old_time(source, reads):
    before, status = keys(source), (source / "model.safetensors").stat()
    assert keys(source) == before and reads.count("model.safetensors") == 1
    while (source / "model.safetensors").stat().st_ctime_ns == status.st_ctime_ns:  # until the clock has ticked
        os.utime(source / "model.safetensors")
    flip_last_weight(source)
    os.utime(source / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert keys(source).isdisjoint(before) and reads.count("model.safetensors") == 2


def test_a_file_that_was_just_written_is_not_remembered(source, reads, monkeypatch):
    monkeypatch.setattr(file_hashes, "SETTLED_NS", 3600 * 10**9)
    keys(source)
    assert reads.count("model.safetensors") == 2


def test_a_hub_model_is_not_read_and_shares_its_scores_with_a_copy(source, tmp_path, reads):
    said, scores = [], tmp_path / "scores.json"
    with serving_hub(source, tmp_path / "hub"):
        cache_config_and_weights()
        files = ModelFiles(MODEL)
        before = content_fingerprint(files)
        companion_files(files)
        assert content_fingerprint(files) == before and not reads
        plan(MODEL, scores=scores, **NO_DATA)
        assert "model.safetensors" not in reads
    assert copy_fingerprint(files) == content_fingerprint(ModelFiles(source))
    plan(source, scores=scores, say=said.append, **NO_DATA)
    assert said == [f"using the scores in {scores}"]
    flip_last_weight(files.folder)
    assert content_fingerprint(files) != before


def test_what_the_release_stored_serves_its_model_until_that_is_edited(tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    (text,), model, said = (tmp_path / "cache/mixedq/text").iterdir(), tmp_path / "model", []
    settings = {"bits": 6.5, "menu": "int4_g32,int8_channel", "target": "sm80", "windows": 2, "length": 32}
    settings |= {"data": tmp_path / "text.txt", "scores": tmp_path / "scores.json", "say": said.append}
    plan(model, **settings)
    assert "using the scores" in said[0] and text.name in keys(model)
    (model / "generation_config.json").write_text("{}")
    assert text.name not in keys(model)
    with pytest.raises(MixedqError, match="scores of another model"):
        plan(model, **settings)


def test_cached_scores_miss_after_one_bit_changes(source):
    said = []
    for edit in (mock.Mock(), mock.Mock(), flip_last_weight):
        edit(source)
        said.append([])
        plan(source, say=said[-1].append, **NO_DATA)
    assert ["using the scores" in str(lines) for lines in said] == [False, True, False]


def test_force_keeps_a_file_that_is_not_these_scores(source, tmp_path):
    path, said = tmp_path / "scores.json", []
    path.write_text("my notes")
    with pytest.raises(MixedqError, match="no plan"):
        plan(source, scores=path, force=True, **NO_DATA | {"bits": 1})
    held = []
    for settings in (NO_DATA, NO_DATA | {"strategy": "iqe"}):
        held.append(path.read_text())
        plan(source, scores=path, force=True, say=said.append, **settings)
        assert f"kept as scores.json.~{len(held)}~" in said[-1]
    plan(source, scores=path, force=True, **settings)
    assert held[0] == "my notes" and [kept.read_text() for kept in sorted(tmp_path.glob("scores.json.*"))] == held


@pytest.mark.parametrize(
    ("change", "cause"), [(os.remove, "No such file"), (lambda path: os.truncate(path, 4096), "it was truncated")]
)
def test_a_shard_that_goes_during_a_run_is_named(source, change, cause):
    files = ModelFiles(source)
    files.read("model.norm.weight")
    change(source / "model.safetensors")
    with pytest.raises(CheckpointError, match=f"model.safetensors changed during this run: {cause}"):
        files.read("lm_head.weight")
