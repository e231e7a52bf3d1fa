import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import random_token_ids, reference_distributions, write_model
from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.source import files

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "bloom": {},
    "gemma2": {},
    "phi3": {},
    "qwen3_moe": {},
    "gpt_oss": {},
    "mixtral": EXPERTS,
    "granitemoe": EXPERTS | {"logits_scaling": 2.0, "tie_word_embeddings": True},
}


def layer_by_layer(model, token_ids):
    with model.loaded(None):
        batch = model.start(torch.tensor([token_ids]))
    for layer_idx in range(len(model.layers)):
        with model.loaded(layer_idx):
            batch = model.advance(layer_idx, batch)
    with model.loaded(None):
        return model.logits(batch.hidden[0]).log_softmax(-1).cpu()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_layer_at_a_time_gives_transformers_answer(family, tmp_path):
    folder, tokens = write_model(tmp_path, family, **FAMILIES[family]), random_token_ids(24)
    model = Model(folder)
    torch.testing.assert_close(
        layer_by_layer(model, tokens), reference_distributions(folder, tokens), atol=2e-4, rtol=0
    )
    assert all(tensor.is_meta for tensor in (*model.network.parameters(), *(matrix.weight for matrix in model.stored)))
    assert all(matrix.source.tensor in model.files.tensors for matrix in model.stored)


def test_a_checkpoint_without_its_root_keeps_its_own_names(tmp_path):
    folder, tokens = write_model(tmp_path, "gpt2"), random_token_ids(8)
    expected, path = reference_distributions(folder, tokens), tmp_path / "model.safetensors"
    save_file({name.removeprefix("transformer."): value.clone() for name, value in load_file(path).items()}, path)
    model = Model(folder)
    torch.testing.assert_close(layer_by_layer(model, tokens), expected, atol=2e-4, rtol=0)
    assert model.units_in(0)[0].layer.shards[0].names == ("h.0.attn.c_attn", "transformer.h.0.attn.c_attn")


def test_units_are_what_vllm_fuses(tmp_path):
    model = Model(write_model(tmp_path, "granitemoe", **EXPERTS))
    assert {unit.name.removeprefix("model.layers.1."): len(unit.matrices) for unit in model.units_in(1)} == {
        "self_attn.qkv_proj": 3,
        "self_attn.o_proj": 1,
        "block_sparse_moe.experts.gate_up_proj": 8,
        "block_sparse_moe.experts.down_proj": 4,
    }


@pytest.mark.parametrize("tensor", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight", "lm_head.weight"])
def test_a_missing_tensor_is_named(tensor, tmp_path):
    path = Path(write_model(tmp_path, "llama"), "model.safetensors")
    save_file({name: value.clone() for name, value in load_file(path).items() if name != tensor}, path)
    with pytest.raises(CheckpointError, match=tensor):
        Model(tmp_path).load_all()


def test_small_tensors_share_one_opening_of_their_file(sparse, monkeypatch):
    opened = mock.Mock(wraps=files.safe_open)
    monkeypatch.setattr(files, "safe_open", opened)
    checkpoint = files.ModelFiles(sparse)
    for name in checkpoint.tensors:
        checkpoint.read(name)
    assert opened.call_count == 1


def test_a_model_with_its_own_code_runs_it_only_when_trusted(tmp_path):
    folder = Path(write_model(tmp_path, "llama", num_hidden_layers=1))
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mine", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="Pass --trust-remote-code"):
        Model(folder)
    # Once trusted, Transformers goes on to look for own.py.
    with pytest.raises(CheckpointError, match=r"own\.py.*Check config\.json"):
        Model(files.ModelFiles(folder, trust_remote_code=True))
