"""Holds `schemes/kv_cache.py` to vLLM's attention backends. `test_cuda_platform.py` runs this for each PRETEND_SM."""

# ruff: noqa: E402
import itertools
import os
from unittest import mock

import pytest

from tests.support.pretend_gpu import fake_cuda_tensors, pretend

SM = int(os.environ["PRETEND_SM"])
pretend(SM)

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.utils import flashinfer
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.attention.selector import get_attn_backend
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from tests.support.caches import attention_layers
from tests.support.pretend_engine import DTYPE, pretend_autotune
from tests.support.pretend_models import engine_config, loaded
from tests.support.published import FP8_BLOCK, write_config
from vllm_mixedq.checkpoints.kv_cache import cache_config
from vllm_mixedq.schemes.kv_cache import (
    CACHE_TYPES,
    AttentionTraits,
    cache_bytes,
    cache_menus,
    vllm_name,
    why_not_mixed,
)
from vllm_mixedq.schemes.targets import gpu

QWEN, TARGET = "Qwen3ForCausalLM", gpu(SM)


@pytest.fixture(autouse=True, scope="module")
def as_if_online():
    """vLLM would ask NVIDIA's server whether FlashInfer's kernels can be downloaded."""
    with pretend_autotune(), mock.patch.object(flashinfer, "has_nvidia_artifactory", lambda: True):
        yield


def is_run_by_vllm(config, name, head_size, has_sinks):
    config.cache_config.cache_dtype = vllm_name(name)
    config.compilation_config.static_forward_context.clear()
    with set_current_vllm_config(config), fake_cuda_tensors(), set_default_torch_dtype(DTYPE):
        options = {"sinks": torch.zeros(8)} if has_sinks else {}
        try:
            layer = Attention(8, head_size, 1.0, 2, cache_config=config.cache_config, **options)
        except ValueError:
            return False
    # `Attention.forward` asserts this.
    return layer.query_quant is None or name != "fp8_e5m2"


def test_the_table_offers_only_types_that_vllm_runs_and_most_of_those(tmp_path):
    config = engine_config(write_config(tmp_path, QWEN, None))
    for name, head_size, has_sinks in itertools.product(CACHE_TYPES[1:], (16, 64, 96, 128, 256), (False, True)):
        reason = why_not_mixed([name], TARGET, AttentionTraits((head_size,), has_sinks=has_sinks))
        is_in_doubt = has_sinks or head_size == 16 or (name, SM) == ("fp8_e5m2", 90)
        if reason is None or not is_in_doubt:
            assert is_run_by_vllm(config, name, head_size, has_sinks) == (reason is None), (name, head_size, reason)


def test_latent_attention_has_a_backend_for_each_of_its_types(tmp_path):
    config = engine_config(write_config(tmp_path, "DeepseekV3ForCausalLM", None))
    menus = cache_menus(TARGET, AttentionTraits((576,), is_mla=True))
    assert menus == ([("none",), ("fp8",)] if SM >= 89 else [("none",)])
    with set_current_vllm_config(config), fake_cuda_tensors():
        assert all(get_attn_backend(576, DTYPE, vllm_name(name), use_mla=True).is_mla() for (name,) in menus)
        for name in ("fp8_e5m2", "int8_per_token_head", "nvfp4"):
            with pytest.raises(ValueError, match="No valid attention backend"):
                get_attn_backend(576, DTYPE, name, use_mla=True)


MENUS = [(menu, False) for menu in cache_menus(TARGET, AttentionTraits())]
MENUS += [(menu, True) for menu in cache_menus(TARGET, AttentionTraits(has_sliding_window=True)) if len(menu) > 1]


@pytest.mark.parametrize(("menu", "has_windows"), MENUS, ids=str)
def test_each_menu_builds_and_its_backends_agree_on_unpadded_pages(tmp_path, menu, has_windows):
    shape = {"num_hidden_layers": len(menu), "head_dim": 128}
    if has_windows:
        kinds = ["sliding_attention", "full_attention"]
        shape |= {"layer_types": kinds, "sliding_window": 128, "use_sliding_window": True}
    folder = write_config(tmp_path, "Qwen2ForCausalLM" if has_windows else QWEN, None, **shape)
    config = engine_config(folder, {"weight": "none", "kv_cache": dict(enumerate(menu))})
    with loaded(config) as model:
        layers = attention_layers(model)
        current_platform.update_block_size_for_backend(config)
        asked = get_kv_cache_layer_configs(config)
        layouts = get_supported_kv_cache_layouts({layer.attn_backend for layer in layers})
        resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], asked.values())
        groups = get_kv_cache_groups(config, asked)
    assert [layer.kv_cache_dtype for layer in layers] == list(map(vllm_name, menu))
    assert len(groups) == (2 if has_windows else 1)
    specs = {name: spec for group in groups for name, spec in group.kv_cache_specs.items()}
    for layer, name in zip(layers, menu, strict=True):
        spec = specs[layer.layer_name]
        assert spec.page_size_bytes == spec.block_size * layer.num_kv_heads * 2 * cache_bytes(name, layer.head_size)
        # FlashAttention's scheduler takes the engine's type for the layer's.
        if layer.attn_backend.get_name() == "FLASH_ATTN":
            assert layer.kv_cache_dtype == config.cache_config.cache_dtype


def test_a_checkpoint_that_stock_serves_whole_takes_one_type_and_no_mix(tmp_path):
    folder, whole = write_config(tmp_path, QWEN, FP8_BLOCK), {"load_format": "sharded_state"}
    config = engine_config(folder, {"kv_cache": "int8_per_token_head"}, **whole)
    assert (config.model_config.quantization, config.cache_config.cache_dtype) == ("fp8", "int8_per_token_head")
    with pytest.raises(ValueError, match="stock vLLM serves this checkpoint whole"):
        engine_config(folder, {"kv_cache": {0: "int8_per_token_head"}}, **whole)


def test_a_mix_that_the_card_lacks_is_an_error_in_a_recipe_and_a_warning_in_a_checkpoint(tmp_path):
    types = {0: "fp8", 1: "fp8_e5m2"}
    folder = write_config(tmp_path, QWEN, FP8_BLOCK | cache_config(types))
    with pytest.raises(ValueError, match=f"SM{SM} cannot .*The layers can take their types from"):
        engine_config(folder, {"kv_cache": types})
    with mock.patch("vllm_mixedq.engine.methods.cache_choice.logger") as logger:
        assert engine_config(folder).quant_config.cache_types == {}
    assert "KV-cache types are not used" in logger.warning.call_args.args[0]
