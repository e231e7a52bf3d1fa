import json
import shlex
from dataclasses import replace

import pytest

from tests.support.memory import arguments_of, inspecting_in_process
from tests.support.models import write_model
from tests.support.popular import write_popular
from tests.support.published import AWQ, FP8_DYNAMIC, write_config
from vllm_mixedq import MixedqError, explain
from vllm_mixedq.engine.tools.memory import MemoryModel
from vllm_mixedq.schemes.deployment import read_deployment

MIB = 1 << 20
# Two layers, each with two KV heads of 128.
TOKEN_BYTES = 2 * 2 * 2 * 128 * 2
WIDE = {"vocab_size": 32768, "intermediate_size": 16384, "max_position_embeddings": 65536}
EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture(autouse=True, scope="module")
def quick_builds():
    with inspecting_in_process():
        yield


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return str(write_config(tmp_path_factory.mktemp("dense"), "Qwen3ForCausalLM", None, **WIDE))


def memory_of(model, recipe=None, **flags):
    return MemoryModel(model, read_deployment(**{"gpu": "sm89:24GiB", "context": 512, "users": 4} | flags), recipe)


def flags_of(text):
    words = shlex.split(text)
    pairs = zip(words[::2], words[1::2], strict=True)
    return {flag[2:]: value if flag in ("--gpu", "--overhead") else int(value) for flag, value in pairs}


def test_the_cache_is_its_layers_and_a_null_block(dense):
    memory, types = memory_of(dense), {0: "nvfp4"}
    assert memory.cache_layers == [0, 1]
    assert memory.cache_bytes({}) == (4 * 512 + 64) * TOKEN_BYTES
    shares = memory.layer_bytes(0, "nvfp4"), memory.layer_bytes(1, "none")
    assert shares == (2048 * TOKEN_BYTES // 2 * 4.5 / 16, 2048 * TOKEN_BYTES // 2)
    size = memory.cache_bytes(types)
    assert size == sum(shares) * 33 // 32
    assert [memory.capacity(types, one) for one in (size, size - 1, -1)] == [(4, 2048), (3, 2048 - 64), (0, 0)]


def test_the_parts_add_up_and_what_is_assumed_can_be_set(dense):
    memory = memory_of(dense)
    parts = memory.breakdown(100 * MIB, {})
    assert sum(part.bytes for part in parts) == 24 << 30
    assert [part.name for part in parts if not part.is_assumed] == ["weights", "KV cache", "free"]
    assert {part.flag for part in parts if part.is_assumed} == {"--overhead", "--gpu-memory-utilization"}
    known = memory.moved_to(replace(memory.deployment, overhead_bytes=1 << 30, gpu_memory_utilization=0.5))
    assert known.room == 11 << 30 and not any(part.is_assumed for part in known.breakdown(0, {}))


def test_ranks_share_heads_and_repeat_those_that_are_too_few(dense):
    memory = memory_of(dense, tp=4)
    assert memory.cache_bytes({}) == (4 * 512 + 64) * TOKEN_BYTES // 2
    leaves = {"self_attn.q_proj": 1 / 4, "self_attn.k_proj": 1 / 2, "mlp.down_proj": 1 / 4, "input_layernorm": 1}
    assert {leaf: memory.rank_share(f"model.layers.1.{leaf}") for leaf in leaves} == leaves
    names = "model.embed_tokens", "lm_head.weight", "model.layers.2.mlp.down_proj", "mtp.fc"
    assert list(map(memory.rank_share, names)) == [1 / 4, 1 / 4, 0, 0]
    assert memory.weight_bytes("int4_g128") == explain(dense, "int4_g128", target="sm89", tp=4).total_bytes


def test_expert_parallelism_counts_the_fullest_rank(tmp_path):
    model = write_config(tmp_path, "Qwen3MoeForCausalLM", None, num_experts=5)
    memory = memory_of(model, "none", tp=2, expert_parallel=True)
    assert memory.rank_share(f"{EXPERTS}.4.up_proj") == memory.rank_share(f"{EXPERTS}.down_proj") == 3 / 5
    assert "--tensor-parallel-size 2 --enable-expert-parallel" in memory.serve_line("m", None, {})
    # The second rank has two experts, and the first has three small ones.
    recipe = {"weight": "none", "dynamic": {r"+:.*experts\.[012]\.": "int4_g128"}, "fused": "split"}
    one_expert_a_layer = 2 * 3 * 256 * 512 * 2
    assert memory.weight_bytes(recipe) == memory.weights.total_bytes - one_expert_a_layer


def test_shared_caches_and_recurrent_layers_have_no_type_to_choose(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 2
    shape = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": kinds}
    assert memory_of(write_config(tmp_path / "a", "Gemma4ForCausalLM", None, **shape)).cache_layers == [0, 1]
    kinds = ["mamba", "mlp", "attention"]
    hybrid = memory_of(write_config(tmp_path / "b", "NemotronHForCausalLM", None, layers_block_type=kinds), tp=2)
    assert hybrid.cache_layers == [2] and hybrid.traits.has_recurrent_layers
    assert {part.name: part.bytes for part in hybrid.breakdown(0, {})}["recurrent state"] > 0


def test_a_fit_trades_the_cache_against_the_weights(dense):
    fit = memory_of(dense, gpu="cpu:96MiB", context=8192, overhead=0).fit()
    options = {option.kv_cache: option for option in fit.options}
    assert options["none"].bits == pytest.approx((96 - 64) * 8 / 81.5, abs=0.02) and options["fp8"].fits
    tighter = memory_of(dense, gpu="cpu:85MiB", context=8192, overhead=0).fit()
    assert [option.kv_cache for option in tighter.options if not option.fits] == ["none"]
    # 80 Mi weights in the MLPs, the embedding and the head, and 1.5 Mi in attention.
    assert options["fp8"].bits == pytest.approx((96 - 32) * 8 / 81.5, abs=0.02)
    assert (fit.fits, fit.kv_cache, fit.nearest) == (True, "fp8", [])
    assert fit.weight_bytes + fit.kv_cache_bytes == 96 * MIB
    assert json.loads(json.dumps(fit.to_dict()))["bits"] == options["fp8"].bits
    assert fit.lines()[0].startswith("It fits: 4 users at 8,192 tokens on cpu:96MiB, with about 6.2")


def test_stored_bits_and_rules_bound_a_plan(tmp_path, dense):
    assert 4 < memory_of(write_config(tmp_path, "Qwen3ForCausalLM", AWQ, intermediate_size=16384)).fit().bits < 4.4
    locked = memory_of(dense, {"ignore": ["mlp"], "kv_cache": "fp8"}, gpu="cpu:96MiB", overhead=0).fit()
    assert not locked.fits and [option.kv_cache for option in locked.options] == ["fp8"]


def test_each_deployment_that_a_no_names_fits_and_only_just(dense):
    fit = memory_of(dense, gpu="sm89:96MiB", context=65536, overhead=0).fit()
    assert not fit.fits and fit.lines()[0].startswith("It does not fit")
    fewer, shorter, ranks, card = nearest = list(map(flags_of, fit.nearest))
    assert (fewer["users"], shorter["users"], ranks["tp"], card["gpu"]) == (1, 4, 2, "l4")
    assert all(memory_of(dense, **flags).fit().fits for flags in nearest)
    assert not memory_of(dense, **shorter | {"context": shorter["context"] + 256}).fit().fits


def test_where_nothing_else_helps_a_no_names_the_memory(dense):
    (enough,) = memory_of(dense, gpu="cpu:8MiB").fit().nearest
    assert memory_of(dense, **flags_of(enough)).fit().fits


def test_the_serve_line_is_quoted_and_has_what_the_figures_assume(dense):
    line = memory_of(dense).serve_line("my model", "it's; a.yaml", {0: "fp8", 1: "fp8"})
    sizes = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 2048, "gpu_memory_utilization": 0.92}
    recipe = {"quantization": "mixedq", "hf_overrides": {"mixedq": "it's; a.yaml"}, "kv_cache_dtype": "fp8"}
    assert arguments_of(line) == ("my model", sizes | recipe)


def test_a_checkpoints_cache_is_the_default_where_the_card_runs_it(tmp_path):
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
    model = write_config(tmp_path, "DeepseekV3ForCausalLM", FP8_DYNAMIC | {"kv_cache_scheme": scheme})
    assert explain(model, gpu="h100").kv_cache == "fp8"
    older = explain(model, gpu="a100", context=512)
    assert older.kv_cache == "none" and "--kv-cache-dtype bfloat16" in older.deployment.serve
    assert any("needs SM89 or later" in warning for warning in older.warnings)
    with pytest.raises(MixedqError, match="needs SM89 or later"):
        explain(model, {"kv_cache": "fp8"}, gpu="a100")


def test_a_layer_that_ranks_do_not_share_is_counted_whole(tmp_path):
    folder = write_popular(tmp_path, "deepseek_v3")
    alone, shared = ({row.name: row.bytes for row in explain(folder, target="sm90", tp=tp).layers} for tp in (1, 2))
    attention = "model.layers.0.self_attn"
    assert shared[f"{attention}.fused_qkv_a_proj"] == alone[f"{attention}.fused_qkv_a_proj"]
    assert shared[f"{attention}.o_proj"] == alone[f"{attention}.o_proj"] // 2


def test_a_model_that_vllm_builds_without_the_hook_takes_one_cache_type(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_dense_layers": 1}
    folder = write_model(tmp_path, "lfm2_moe", layer_types=["full_attention"] * 2, **experts)
    with pytest.raises(MixedqError, match="cannot mix none and fp8"):
        explain(folder, {"kv_cache": {"0": "fp8"}}, gpu="cpu:1GiB", context=64)
