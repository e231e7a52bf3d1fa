"""Holds predictions from a machine with no GPU to vLLM's allocator on vLLM's own backends. See `test_memory.py`."""

# ruff: noqa: E402
import json
import os
from pathlib import Path
from unittest import mock

import pytest

from tests.support.pretend_gpu import pretend

pretend(int(os.environ["PRETEND_SM"]))

from vllm.platforms import current_platform
from vllm.utils import flashinfer
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from tests.support.memory import arguments_of
from tests.support.pretend_engine import pretend_autotune
from tests.support.pretend_models import engine_config, loaded

PREDICTIONS = json.loads(Path(os.environ["PREDICTED_CACHES"]).read_text())


@pytest.fixture(autouse=True, scope="module")
def with_no_network():
    """vLLM would ask NVIDIA's server whether FlashInfer's kernels can be downloaded."""
    with pretend_autotune(), mock.patch.object(flashinfer, "has_nvidia_artifactory", lambda: True):
        yield


@pytest.mark.parametrize("name", PREDICTIONS)
def test_the_cache_is_the_least_that_holds_the_users(name):
    serve_line, size = PREDICTIONS[name]
    folder, arguments = arguments_of(serve_line)
    config = engine_config(folder, arguments.pop("hf_overrides")["mixedq"], **arguments)
    with loaded(config):
        current_platform.update_block_size_for_backend(config)
        asked = get_kv_cache_layer_configs(config)
        layers = config.compilation_config.static_forward_context
        layouts = get_supported_kv_cache_layouts({layers[name].get_attn_backend() for name in asked})
        resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], asked.values())
        groups = planning.get_global_kv_cache_groups(config, [asked])
        if hasattr(planning, "plan_kv_cache"):
            cache, _ = planning.plan_kv_cache(config, [asked], [size], groups)
        else:  # vLLM 0.35
            (cache,) = planning.get_kv_cache_configs(config, [asked], [size], groups)
    # vLLM's count includes the null block.
    requests = get_kv_cache_capacity(config, cache)[1] * (cache.num_blocks - 1) / cache.num_blocks
    assert (requests, size % cache.num_blocks) == (pytest.approx(arguments["max_num_seqs"]), 0)
