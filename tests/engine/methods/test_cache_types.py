"""Each layer's KV cache has the type that the recipe, or else the checkpoint, gives it."""

import functools
import json
import pickle

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention

from tests.support.architectures import write_architecture
from tests.support.batches import generate_batch, mean_error
from tests.support.caches import attention_layers, served_cache_types, with_cache_types
from tests.support.drafts import accepted_share, write_eagle
from tests.support.mixedq import CHECKPOINTS, edited_copy, serve
from tests.support.models import load_reference, write_model
from vllm_mixedq.checkpoints.kv_cache import cache_config
from vllm_mixedq.engine.compat.single_rank import single_rank
from vllm_mixedq.engine.methods.kv_cache import built_cache_types
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.schemes.kv_cache import CACHE_TYPES, vllm_name

INT4, INT8 = "int4_per_token_head", "int8_per_token_head"
FP8_SCHEME = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False, "strategy": "tensor"}


def recipe(kv_cache):
    return {"weight": "none", "kv_cache": kv_cache}


def run(llm):
    return generate_batch(llm, [3, 30, 45], prompt_logprobs=0)


def assert_rounded_as(outputs, folder, types, scales=None):
    """A float16 key now and then rounds to another code than its float32 twin, so the match is relative."""
    error = mean_error(outputs, with_cache_types(load_reference(folder), types, scales))
    unrounded = mean_error(outputs, load_reference(folder))
    assert error < unrounded / 2


def configured(folder, kv_cache=None, **arguments):
    overrides = {"mixedq": {"kv_cache": kv_cache}} if kv_cache else {}
    settings = {"quantization": "mixedq", "hf_overrides": overrides, "skip_tokenizer_init": True, "max_model_len": 64}
    return EngineArgs(str(folder), **settings | arguments).create_engine_config()


def as_compressed_tensors(source, folder, tensors=None, **keys):
    settings = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}} | keys
    return edited_copy(source, folder, tensors, lambda config: config.update(quantization_config=settings))


def test_one_model_mixes_every_type_in_pages_with_no_padding(tmp_path, log):
    types = [INT4, "nvfp4", *(name for name in CACHE_TYPES if name not in (INT4, "nvfp4"))]
    folder = write_model(tmp_path, "qwen3", num_hidden_layers=len(types), head_dim=48)
    arguments = {"dtype": "float16", "block_size": 16, "kv_cache_memory_bytes": 1 << 20}
    with serve(folder, recipe(dict(enumerate(types))), **arguments) as llm:
        assert served_cache_types(llm) == list(map(vllm_name, types))
        outputs, num_blocks = run(llm), llm.llm_engine.vllm_config.cache_config.num_gpu_blocks
    assert_rounded_as(outputs, folder, types)
    # Two heads, each with a key and a value.
    assert num_blocks == (1 << 20) // (16 * 4 * (28 + 27 + 96 + 48 + 48 + 52 + 52))
    assert f"KV cache by layer: {INT4} in 0; nvfp4 in 1; none in 2; fp8 in 3" in log.text


@pytest.mark.slow
@pytest.mark.parametrize("kv_cache", [INT4, "nvfp4", {"default": "nvfp4", "1": "none"}], ids=str)
def test_the_transformers_backend_rounds_its_cache(llama, kv_cache):
    types = [kv_cache] * 2 if isinstance(kv_cache, str) else ["nvfp4", "none"]
    with serve(llama, recipe(kv_cache), dtype="float16") as llm:
        assert served_cache_types(llm) == list(map(vllm_name, types))
        outputs = run(llm)
    assert_rounded_as(outputs, llama, types)


@pytest.mark.slow
@pytest.mark.parametrize("types", [[INT4, "none", "fp8"], ["none", "nvfp4", INT8]], ids=str)
def test_sliding_windows_mix_types_in_padded_pages(tmp_path, types):
    windows = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "sliding_window": 8}
    folder = write_model(tmp_path, "qwen2", num_hidden_layers=3, use_sliding_window=True, **windows)

    def is_padded(model):
        return any(not layer.kv_cache.transpose(1, 2).is_contiguous() for layer in attention_layers(model))

    with serve(folder, recipe(dict(enumerate(types))), dtype="float16") as llm:
        assert llm.apply_model(is_padded) == [True]
        outputs = run(llm)
    assert_rounded_as(outputs, folder, types)


@pytest.mark.slow
@pytest.mark.parametrize("kv_cache", [INT4, {1: "nvfp4", 3: "none"}, {"0-1": INT4, "2-3": "fp8"}], ids=str)
def test_a_hybrid_rounds_the_cache_of_its_attention_layers(tmp_path, kv_cache):
    kinds = ["linear_attention", "full_attention"] * 2
    folder = write_architecture(tmp_path, "qwen3_5_text", num_hidden_layers=4, layer_types=kinds)
    types = dict(zip((1, 3), [kv_cache] * 2 if isinstance(kv_cache, str) else kv_cache.values(), strict=True))
    with serve(folder, recipe(kv_cache), dtype="float16") as llm:
        assert served_cache_types(llm) == list(map(vllm_name, types.values()))
        outputs = run(llm)
    assert_rounded_as(outputs, folder, types)
    with pytest.raises(ValueError, match=r"no KV cache in layer 2,.*The layers with a cache are 1, 3"):
        configured(folder, {2: "fp8"})


@pytest.mark.slow
def test_latent_attention_takes_one_type(tmp_path):
    folder = write_architecture(tmp_path, "deepseek_v3", first_k_dense_replace=2)
    with serve(folder, recipe("fp8"), dtype="float16") as llm:
        assert served_cache_types(llm) == ["fp8", "fp8"]
    with pytest.raises(ValueError, match=r"cannot mix none and fp8 .*\(MLA\) has one cache type"):
        configured(folder, {0: "fp8"})
    with pytest.raises(ValueError, match=r"in nvfp4: latent attention \(MLA\) takes only"):
        configured(folder, "nvfp4")


@pytest.mark.slow
def test_an_export_is_served_with_its_types_and_only_static_layers_take_its_scales(tmp_path):
    source, types = write_model(tmp_path / "source", "qwen3", num_hidden_layers=4), [INT4, "fp8", "none", "nvfp4"]
    scales = {0: (0.5, 0.25), 1: (0.003, 0.3), 2: (0.5, 0.25), 3: (0.0005, 0.125)}

    def add_scales(tensors):
        for layer, pair in scales.items():
            for leaf, scale in zip(("k_scale", "v_scale"), pair, strict=True):
                tensors[f"model.layers.{layer}.self_attn.{leaf}"] = torch.tensor([scale])

    keys = cache_config(dict(enumerate(types))) | {"kv_cache_scheme": FP8_SCHEME}
    with serve(as_compressed_tensors(source, tmp_path / "export", add_scales, **keys), dtype="float16") as llm:
        assert served_cache_types(llm) == list(map(vllm_name, types))
        (held,) = llm.apply_model(lambda model: [layer._k_scale.item() for layer in attention_layers(model)])
        outputs = run(llm)
    assert held == pytest.approx([1, 0.003, 1, 0.0005])
    assert_rounded_as(outputs, source, types, scales)


@pytest.mark.slow
def test_stock_vllm_and_transformers_load_an_export_with_a_16_bit_cache(tmp_path):
    def add_types(config):
        config["quantization_config"] |= cache_config({0: "nvfp4", 1: "fp8"})

    folder = edited_copy(CHECKPOINTS / "ct_fp8_channel_token", tmp_path / "export", config=add_types)
    assert load_reference(folder)(torch.tensor([[1, 2, 3]])).logits.isfinite().all()
    stock = configured(folder, quantization=None)
    assert (stock.quant_config.get_name(), stock.cache_config.cache_dtype) == ("compressed-tensors", "auto")


@pytest.mark.slow
def test_a_draft_keeps_16_bits_beside_a_mix(tmp_path):
    target, draft, _ = write_eagle(tmp_path)
    speculation = {"method": "eagle", "model": draft, "quantization": "mixedq", "num_speculative_tokens": 2}
    arguments = {"speculative_config": speculation, "disable_log_stats": False}

    def types_in_draft(worker):
        return [layer.kv_cache_dtype for layer in attention_layers(worker.get_draft_model())]

    with serve(target, recipe({"default": INT8, 0: "fp8"}), dtype="float16", **arguments) as llm:
        generate_batch(llm, [3, 10, 20], max_tokens=40, temperature=0)
        assert (served_cache_types(llm), llm.collective_rpc(types_in_draft)) == (["fp8", INT8], [["auto"]])
        assert accepted_share(llm) > 0.05


@pytest.mark.parametrize(
    ("kv_cache", "arguments", "message"),
    [
        ("nvfp4", {"kv_cache_dtype": "fp8"}, "layer 0's KV cache is nvfp4 in the recipe, and fp8 by --kv-cache-dtype"),
        ({1: "none"}, {"kv_cache_dtype": "fp8"}, "layer 1's KV cache is none in the recipe"),
        ("fp8", {"kv_cache_dtype": "bfloat16"}, "and bfloat16 by --kv-cache-dtype bfloat16. Drop the flag"),
        ("fp8", {"kv_cache_dtype_skip_layers": ["1"]}, "layer 1's .* none by --kv-cache-dtype-skip-layers"),
        ({"1-2": "fp8"}, {}, "at kv_cache > 1-2: the model has no layer 2. Its decoder layers are 0 to 1"),
    ],
)
def test_what_contradicts_the_recipe_is_refused(qwen, kv_cache, arguments, message):
    with pytest.raises(ValueError, match=message):
        configured(qwen, kv_cache, **arguments)


def test_flags_that_agree_with_the_recipe_stand(qwen):
    config = configured(
        qwen, {"default": "fp8", 1: "none"}, kv_cache_dtype="fp8_e4m3", kv_cache_dtype_skip_layers=["1"]
    )
    assert (config.cache_config.cache_dtype, config.quant_config.cache_types) == ("fp8_e4m3", {})


def test_a_mix_reaches_the_workers_and_the_compile_key(qwen):
    first, second = (configured(qwen, {layer: "fp8"}) for layer in (0, 1))
    assert pickle.loads(pickle.dumps(first.quant_config)).cache_types == {0: "fp8", 1: "none"}
    assert first.quant_config.compile_key["KV cache"] != second.quant_config.compile_key["KV cache"]


def with_modelopt_cache(folder, **keys):
    folder = edited_copy(CHECKPOINTS / "modelopt_nvfp4", folder, config=lambda c: c["quantization_config"].update(keys))
    side_file = json.loads((folder / "hf_quant_config.json").read_text())
    side_file["quantization"] |= keys
    (folder / "hf_quant_config.json").write_text(json.dumps(side_file))
    return folder


def test_a_recipe_wins_over_a_checkpoints_type_though_vllm_has_put_that_in_the_flags_place(tmp_path):
    folder = with_modelopt_cache(tmp_path / "model", kv_cache_quant_algo="FP8")
    chosen = [configured(folder, kv_cache).cache_config.cache_dtype for kv_cache in (None, INT8, "none")]
    assert chosen == ["fp8_e4m3", INT8, "bfloat16"]
    with pytest.raises(ValueError, match="and fp8_e4m3 by --kv-cache-dtype"):
        configured(folder, INT8, kv_cache_dtype="fp8_e4m3")


def test_modelopts_types_by_layer_are_a_default_that_a_flag_overrides(tmp_path):
    layers = {"model.layers.0.self_attn": {"quant_algo": "NVFP4"}}
    keys = {"kv_cache_quant_algo": "MIXED_PRECISION", "kv_cache_quantized_layers": layers}
    folder = with_modelopt_cache(tmp_path / "model", **keys)
    assert configured(folder).quant_config.cache_types[0] == "nvfp4"
    flagged = configured(folder, kv_cache_dtype="fp8")
    assert (flagged.cache_config.cache_dtype, flagged.quant_config.cache_types) == ("fp8", {})


def test_a_layer_that_shares_a_cache_takes_its_owners_type_and_one_built_with_no_config_is_refused(qwen):
    config = configured(qwen, {0: INT8})
    shape = {"num_heads": 4, "head_size": 32, "scale": 1.0, "cache_config": config.cache_config}
    with single_rank(config), set_current_vllm_config(config):
        build = functools.partial(Attention, **shape, quant_config=config.quant_config)
        layers = [
            build(prefix="layers.0.attn"),
            build(prefix="layers.1.attn", kv_sharing_target_layer_name="layers.0.attn"),
        ]
        deaf = Attention(**shape, prefix="other.0.attn")
    assert [layer.kv_cache_dtype for layer in layers] == [INT8, INT8]
    assert built_cache_types(torch.nn.ModuleList(layers), config.quant_config.cache_types) == {0: INT8}
    with pytest.raises(UnsupportedError, match=r"builds other\.0\.attn without asking mixedq"):
        built_cache_types(deaf, config.quant_config.cache_types)
