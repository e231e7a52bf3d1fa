"""The cache that is predicted here for a GPU is the one that vLLM's CUDA platform would make."""

import json
from pathlib import Path

import pytest

from tests.support.memory import inspecting_in_process, recipe_with
from tests.support.nested import check_on_pretend_gpu
from tests.support.published import write_config
from vllm_mixedq.engine.tools.memory import MemoryModel
from vllm_mixedq.schemes.deployment import read_deployment
from vllm_mixedq.schemes.kv_cache import cache_menus

CONTEXT = 9000
SHAPES = {
    "Qwen3ForCausalLM": {"num_hidden_layers": 6},
    "GptOssForCausalLM": {},
    "DeepseekV32ForCausalLM": {},
    "Qwen3NextForCausalLM": {},
}
MORE_SHAPES = {
    "Llama4ForCausalLM": {"no_rope_layers": [1, 0], "attention_chunk_size": 1024},
    **{f"{name}ForCausalLM": {} for name in ("Cohere2", "Gemma4", "DeepseekV3", "Glm4MoeLite")},
    "NemotronHForCausalLM": {"layers_block_type": ["mamba", "mlp", "attention"]},
}
SWEEP = [pytest.param(sm, True, marks=pytest.mark.exhaustive) for sm in (80, 89, 100, 120)]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("sm", "is_sweep"), [(90, False), *SWEEP])
def test_predictions_hold_on_each_generation(tmp_path, monkeypatch, sm, is_sweep):
    deployment, predictions = read_deployment(gpu=f"sm{sm}:24GiB", context=CONTEXT, users=5), {}
    for architecture, shape in (SHAPES | MORE_SHAPES if is_sweep else SHAPES).items():
        if architecture == "DeepseekV32ForCausalLM" and sm < 90:
            continue  # vLLM has no sparse attention there
        folder = write_config(tmp_path / architecture, architecture, None, max_position_embeddings=CONTEXT, **shape)
        with inspecting_in_process():
            memory = MemoryModel(folder, deployment, "none")
        menus = cache_menus(deployment.target, memory.traits)
        for menu in menus if is_sweep else [next(menu for menu in menus if menu != ("none",))]:
            types = {layer: menu[index % len(menu)] for index, layer in enumerate(memory.cache_layers)}
            line = memory.serve_line(str(folder), recipe_with(types), types)
            predictions[f"{architecture}-{'-'.join(menu)}"] = line, memory.cache_bytes(types)
    (tmp_path / "predictions.json").write_text(json.dumps(predictions))
    monkeypatch.setenv("PREDICTED_CACHES", str(tmp_path / "predictions.json"))
    check_on_pretend_gpu(sm, Path(__file__).with_name("allocator_as_any_sm.py"))
