"""`quantize` loses nothing to `--force`, a full disk, an interrupt or a kill."""

import errno
import itertools
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from vllm_mixedq import MixedqError, explain, quantize
from vllm_mixedq.planner.export.folder import output_folder, replacement, resume
from vllm_mixedq.utils.messages import Messages


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def files_of(text, *names):
    return {Path(name): f"{text} {name}".encode() for name in names}


OLD = files_of("old", "config.json", "model-00001-of-00002.safetensors", "additional_chat_templates/tools.jinja")
NEW = files_of("new", "config.json", "model.safetensors", "tokenizer.json")
MINE = files_of(
    "my",
    *("tokenizer_notes.md", "tokenizer_train.py", "pytorch_model_surgery.py", "vocab.csv", "chat_template_ideas.txt"),
    *("my_quant_config.json", "count_tokens_log.json", "params.json", "runs/model.safetensors"),
)


def before_rename(patch, number, action):
    rename, calls = Path.rename, itertools.count()

    def renamed(source, destination):
        if next(calls) == number:
            action()
        return rename(source, destination)

    patch.setattr(Path, "rename", renamed)


def refuse():
    raise OSError(errno.EROFS, os.strerror(errno.EROFS))


@pytest.mark.parametrize(
    "old",
    [
        OLD | files_of("old", "added_tokens.json", "tokenizer.model", "hf_quant_config.json"),
        files_of("old", "pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json"),
        files_of("old", "consolidated.safetensors", "params.json", "tekken.json"),
        files_of("old", "part0.safetensors")
        | {
            Path("model.safetensors.index.json"): json.dumps(
                {"weight_map": {"a": "part0.safetensors", "b": "runs/model.safetensors", "c": "vocab.csv"}}
            ).encode()
        },
    ],
)
def test_the_old_model_goes_wholly_and_files_with_like_names_stay(tmp_path, old):
    mine = {name: data for name, data in MINE.items() if name not in old}
    out = write_files(tmp_path / "out", old | mine)
    assert replacement.replace_model(out, write_files(tmp_path / "new", NEW)) == []
    assert contents(out) == NEW | mine and list(tmp_path.iterdir()) == [out]


def test_a_file_in_the_way_is_kept_unless_the_new_one_is_the_same(dense, tmp_path):
    source = write_files(shutil.copytree(dense, tmp_path / "source"), files_of("their", "LICENSE", "NOTICE"))
    mine = files_of("my", "LICENSE", "LICENSE.~1~", "config.json")
    out = write_files(tmp_path / "out", mine | files_of("their", "NOTICE"))
    warnings = quantize(source, "int4_g32", out, force=True).warnings
    assert len(warnings) == 2 and "kept as config.json.~1~" in warnings[0] and "kept as LICENSE.~2~" in warnings[1]
    assert contents(out) == contents(quantize(source, "int4_g32", tmp_path / "fresh").folder) | {
        Path("LICENSE.~1~"): b"my LICENSE.~1~",
        Path("LICENSE.~2~"): b"my LICENSE",
        Path("config.json.~1~"): b"my config.json",
    }


def test_vllm_does_not_load_other_safetensors_with_the_model(dense, tmp_path):
    from vllm.model_executor.model_loader.weight_utils import filter_duplicate_safetensors_files

    out = write_files(tmp_path / "out", files_of("my", "steering.safetensors"))
    quantize(dense, "int4_g32", out, force=True)
    found = [str(path) for path in out.glob("*.safetensors")]
    loaded = filter_duplicate_safetensors_files(found, str(out), "model.safetensors.index.json")
    assert len(found) == 2 and loaded == [str(out / "model.safetensors")]
    assert explain(out, layers=["model.layers.1.mlp.down_proj"]).layers[0].stored == "int4_g32"


def test_a_folder_that_the_source_links_into_is_refused(dense, tmp_path):
    folders = [shutil.copytree(dense, tmp_path / "blobs"), tmp_path / "snapshot", tmp_path / "view"]
    for target, links in itertools.pairwise(folders):
        links.mkdir()
        for file in target.iterdir():
            (links / file.name).symlink_to(Path("..", target.name, file.name))
    blobs, snapshot, view = folders
    for output in (blobs, snapshot):
        with pytest.raises(MixedqError, match="being read, links into"):
            quantize(view, "int4_g32", output, force=True)
    # Links to the source are replaced, and not written through.
    quantize(blobs, "int4_g32", view, force=True)
    assert contents(snapshot) == contents(Path(dense)) != contents(view)


@pytest.mark.parametrize("step", range(len(OLD) + len(NEW)))
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_at_any_step_of_the_swap_is_delivered_after_it(tmp_path, monkeypatch, step, number):
    out, seen = write_files(tmp_path / "out", OLD | MINE), []
    before_rename(monkeypatch, step, lambda: signal.raise_signal(number))
    previous = signal.signal(number, lambda *_: seen.append(contents(out)))
    try:
        replacement.replace_model(out, write_files(tmp_path / "new", NEW))
    finally:
        signal.signal(number, previous)
    assert seen == [NEW | MINE]


@pytest.mark.parametrize("step", range(len(OLD) + len(NEW)))
def test_no_step_of_the_swap_loses_a_file_and_a_failed_one_is_undone(tmp_path, monkeypatch, step):
    out, new = write_files(tmp_path / "out", OLD), write_files(tmp_path / "new", NEW)
    before = set(tmp_path.rglob("*"))

    def look_and_fail():
        assert set(contents(tmp_path).values()) == {*OLD.values(), *NEW.values()}
        assert (out / "config.json").exists() == (step == 0)
        refuse()

    before_rename(monkeypatch, step, look_and_fail)
    with pytest.raises(OSError, match="Read-only"):
        replacement.replace_model(out, new)
    assert contents(out) == OLD and contents(new) == NEW and set(tmp_path.rglob("*")) == before


def test_a_model_can_be_replaced_from_a_thread(tmp_path):
    out, new = write_files(tmp_path / "out", OLD), write_files(tmp_path / "new", NEW)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(replacement.replace_model, out, new).result()
    assert contents(out) == NEW


def test_finished_work_outlives_a_failed_swap_and_the_next_run(dense, tmp_path, monkeypatch):
    fresh = contents(quantize(dense, "int4_g32", tmp_path / "fresh").folder)
    out = write_files(tmp_path / "out", OLD)
    with monkeypatch.context() as patch, pytest.raises(MixedqError, match=r"Read-only.*It is finished") as failure:
        before_rename(patch, 3, refuse)
        quantize(dense, "int4_g32", out, force=True)
    (finished,) = out.glob("mixedq-finished-*")
    assert str(finished) in str(failure.value) and OLD.items() <= contents(out).items()
    quantize(dense, "int8_g32", out, force=True)
    assert contents(finished) == fresh


def test_a_folder_that_appears_during_the_run_keeps_its_files(dense, tmp_path, monkeypatch):
    fresh = contents(quantize(dense, "int4_g32", tmp_path / "fresh").folder)
    before_rename(monkeypatch, 0, lambda: write_files(tmp_path / "logged", MINE))
    assert contents(quantize(dense, "int4_g32", tmp_path / "logged").folder) == fresh | MINE
    before_rename(monkeypatch, 0, lambda: write_files(tmp_path / "taken", OLD))
    with pytest.raises(MixedqError, match="put there during the run"):
        quantize(dense, "int4_g32", tmp_path / "taken")
    (finished,) = tmp_path.glob("mixedq-finished-*")
    assert contents(tmp_path / "taken") == OLD and contents(finished) == fresh


def test_a_read_only_disk_is_not_called_full(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: refuse())
    with pytest.raises(MixedqError, match=r"Read-only file system\. Give another path"):
        quantize(dense, "int4_g32", tmp_path / "out")


def test_force_replaces_the_model_and_nothing_else(dense, tmp_path, monkeypatch):
    out = tmp_path / "out"
    out.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(resume, "SHARD_BYTES", 100_000)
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

    save = resume.save_file
    for module, name, stand_in, message in [
        (shutil, "disk_usage", lambda _: SimpleNamespace(free=1), "0 are free"),
        (resume, "save_file", lambda tensors, path, _: save(tensors, path / "nowhere"), "cannot write"),
        (os, "fsync", fail, "No space left"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(module, name, stand_in)
            for folder in (out, tmp_path / "new"):
                with pytest.raises(MixedqError, match=message):
                    quantize(dense, "int4_g32", folder, force=True)
        assert contents(tmp_path) == before and list(tmp_path.iterdir()) == [out]


def test_two_runs_cannot_share_a_folder(dense, tmp_path):
    first = output_folder.OutputFolder(tmp_path / "out", 0, key="", force=False, messages=Messages(None))
    with first, pytest.raises(MixedqError, match="another run"):
        quantize(dense, "int4_g32", tmp_path / "out")
