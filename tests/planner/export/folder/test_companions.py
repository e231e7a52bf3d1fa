"""Which files go with an export, and which go with the model that it replaces."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from tests.support.hub import MODEL, cache_config_and_weights, serving_hub
from vllm_mixedq import CheckpointError
from vllm_mixedq.planner.export.folder.companions import companion_files
from vllm_mixedq.planner.export.folder.replacement import replace_model
from vllm_mixedq.planner.model.source.files import ModelFiles

TENSOR = save({"linear.weight": torch.ones(2, 2)})
SAVED = {"chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}


def modules(**kinds):
    return json.dumps([{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in kinds.items()])


NEEDED = dict.fromkeys(
    (
        *("additional_chat_templates/tool_use.jinja", "preprocessor_config.json", "tekken.json", "qwen.tiktoken"),
        *("1_Pooling/config.json", "2_Dense/config.json", "sentence_bert_config.json", "sparse_linear.pt"),
        *("LICENSE", "Notice.txt", "MODEL-LICENSE", "USE_POLICY.md", "LICENSES/MIT.txt", "parts/norm.py", "table.npy"),
    ),
    "{}",
) | {
    "modules.json": modules(Transformer="", Pooling="1_Pooling", Dense="2_Dense", Normalize="3_Normalize"),
    "2_Dense/model.safetensors": TENSOR,
    "processor_config.json": '{"auto_map": {"AutoProcessor": "model.Processor", "Other": "org/repo--far.Away"}}',
    "model.py": "from .parts.layers import Layer\nTABLE = 'table.npy'",
    "parts/layers.py": "from . import (\n    norm,\n)",
}
UNWANTED = dict.fromkeys(
    (
        *("consolidated.safetensors", "params.json", "pytorch_model.bin", "model.q4.gguf", "onnx/model.onnx"),
        *("original/tokenizer.model", "quantize_config.json", "adapter_config.json", "mixedq_recipe.yaml", "README.md"),
        *("optimizer.pt", "training_args.bin", "checkpoint-5/tokenizer.json", "chats.jsonl", ".env", "LICENSE.~1~"),
        *("._tokenizer.json", "scripts/train.py"),
    ),
    "{}",
)


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


@pytest.fixture
def source(dense, tmp_path):
    return Path(shutil.copytree(dense, tmp_path / "source"))


def test_what_serving_needs_goes_and_nothing_else(source):
    found = companion_files(ModelFiles(write(source, NEEDED | UNWANTED)))
    assert found.paths == {name: source / name for name in {*NEEDED, *SAVED}} and not found.warnings
    assert found.licence_files == ["LICENSE", "LICENSES/MIT.txt", "MODEL-LICENSE", "Notice.txt", "USE_POLICY.md"]


def test_a_hub_model_has_them_fetched_and_no_other_weights(source, tmp_path):
    # The cache holds files with the same bytes only once.
    with serving_hub(write(source, NEEDED | {name: f'"{name}"' for name in UNWANTED}), tmp_path / "hub") as downloaded:
        cache_config_and_weights()
        downloaded.clear()
        found = companion_files(ModelFiles(MODEL))
    assert found.paths.keys() == {*NEEDED, *SAVED} and not found.warnings
    assert all(path.read_bytes() == (source / name).read_bytes() for name, path in found.paths.items())
    assert set(downloaded) <= {*found.paths, "README.md"} and "README.md" in downloaded


def test_what_the_hub_does_not_give_is_named(source, tmp_path, monkeypatch):
    with serving_hub(write(source, {"LICENSE": "terms"}), tmp_path / "hub", refused=["LICENSE"]):
        cache_config_and_weights()
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            offline = companion_files(ModelFiles(MODEL))
        online = companion_files(ModelFiles(MODEL))
    assert not offline.paths and "a licence file" in offline.warnings[0] and "no tokenizer" in offline.warnings[1]
    assert online.paths.keys() == SAVED and "The export lacks 'LICENSE'" in online.warnings[0]


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({"modules.json": modules(Pooling="1_Pooling")}, "the folder '1_Pooling', which was not found"),
        ({"modules.json": modules(Transformer="0_BERT"), "0_BERT/model.safetensors": TENSOR}, "another model"),
        ({"tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["own.Slow", null]}}'}, "not found: 'own.py'"),
        ({"value_head.pt": "", "adapter_model.safetensors": ""}, "'adapter_model.safetensors', 'value_head.pt'"),
    ],
)
def test_a_gap_is_warned_of(source, files, warning):
    found = companion_files(ModelFiles(write(source, files)))
    assert len(found.warnings) == 1 and warning in found.warnings[0]
    assert found.paths.keys() <= {*SAVED, "modules.json"}


def test_modules_json_cannot_reach_outside_the_folder(source, tmp_path):
    private = write(tmp_path / "private", {"config.json": "{}"})
    write(source, {"modules.json": modules(Pooling="../private", Dense=str(private))})
    assert companion_files(ModelFiles(source)).paths.keys() == {*SAVED, "modules.json"}
    replace_model(source, write(tmp_path / "new", {"config.json": "new"}))
    assert names(private) == names(source) == {"config.json"}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("tokenizer.json", '{"model": {"vocab": {"a"', "tokenizer.json is truncated"),
        ("generation_config.json", "{}".encode("utf-16"), "plain UTF-8"),
        ("modules.json", "[", "modules.json is truncated"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.model", "", "is empty"),
        ("2_Dense/model.safetensors", TENSOR[:-1], "truncated or damaged"),
    ],
)
def test_a_damaged_file_is_refused(source, name, data, message):
    with pytest.raises(CheckpointError, match=message):
        companion_files(ModelFiles(write(source, NEEDED | {name: data})))


OLD = {"config.json": '{"auto_map": {"AutoModel": "model.Own"}}', "model.safetensors": "old"} | {
    name: data for name, data in NEEDED.items() if name.endswith((".py", ".json", ".jinja", ".safetensors", ".pt"))
}
NEW = {"config.json": "new", "model.safetensors": "new", "1_Pooling/config.json": "new"}


def test_an_old_models_folders_and_code_go_and_the_users_files_in_them_stay(tmp_path):
    mine = {"2_Dense/notes.txt": "mine", "train.py": "mine", "README.md": "mine"}
    out, new = write(tmp_path / "out", OLD | mine), write(tmp_path / "new", NEW)
    assert replace_model(out, new) == [] and not new.exists()
    assert names(out) == {*NEW, *mine, "1_Pooling", "2_Dense"}
    assert {name: (out / name).read_text() for name in NEW | mine} == NEW | mine


def test_a_linked_folder_is_not_written_through(tmp_path):
    shared = write(tmp_path / "shared", {"config.json": "shared", "tools.jinja": "shared"})
    out = write(tmp_path / "out", {"model.safetensors": "old"})
    for link in ("1_Pooling", "additional_chat_templates"):
        (out / link).symlink_to(shared)
    (warning,) = replace_model(out, write(tmp_path / "new", NEW))
    assert "kept as 1_Pooling.~1~" in warning and (out / "1_Pooling/config.json").read_text() == "new"
    assert [path.read_text() for path in shared.iterdir()] == ["shared"] * 2
    assert not (out / "additional_chat_templates").exists()
