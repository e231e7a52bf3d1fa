"""Layers and models that go to stock vLLM's own methods. `test_handover.py` runs this file."""

# ruff: noqa: E402
import asyncio
import copy
import pickle
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from prometheus_client import REGISTRY

from tests.support.pretend_gpu import CudaOpsOnTheCpu, pretend

pretend(90)

from vllm.config import replace, set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader import base_loader, get_model

from tests.support import published
from tests.support.mixedq import CHECKPOINTS, edited_copy
from tests.support.pretend_engine import pretend_autotune
from tests.support.pretend_models import STOCK, engine_config, loaded, logits_of
from tests.support.published import FP8_BLOCK, FP8_BLOCK_UE8M0, FP8_STATIC, write_config
from vllm_mixedq import CheckpointError, RecipeError, UnsupportedError, explain
from vllm_mixedq.engine import metrics, whole_model
from vllm_mixedq.engine.kernels import selector
from vllm_mixedq.engine.methods import build
from vllm_mixedq.engine.methods.built_model import review
from vllm_mixedq.engine.methods.linear import MixedqLinearMethod

QWEN, QWEN_MOE = "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"
INT8 = {"num_bits": 8, "type": "int"}
INPUTS_WITH_ZERO_POINTS = published.compressed_tensors(
    "int-quantized", INT8 | {"strategy": "channel"}, INT8 | {"strategy": "token", "dynamic": True, "symmetric": False}
)
ON_THE_HEAD = {"dynamic": {"+:lm_head": "fp8_channel"}}


@pytest.fixture(scope="module", autouse=True)
def autotune():
    with pretend_autotune():
        yield


def kernels_of(config):
    return {name: plan.shards[0].kernel for name, plan in config.quant_config.build.plans.items()}


def tensors_as_loaded(folder, recipe):
    """Load real tensors on the CPU, and stop before any kernel lays them out."""
    config = engine_config(folder, recipe, load_format="auto", max_model_len=32)
    config.load_config = replace(config.load_config, device="cpu")
    with (
        set_current_vllm_config(config),
        CudaOpsOnTheCpu(),
        mock.patch.object(build, "local_torch_device", lambda: torch.device("cpu")),
        mock.patch.object(base_loader, "process_weights_after_loading"),
        mock.patch.multiple(torch.accelerator, empty_cache=mock.DEFAULT, max_memory_allocated=lambda *_: 0),
    ):
        model = get_model(vllm_config=config)
    methods = {name: type(one.quant_method) for name, one in model.named_modules() if isinstance(one, LinearBase)}
    return methods, {name: one.data for name, one in model.named_parameters() if one.numel()}


@pytest.fixture
def every_layer_goes_to_stock():
    """As in a model that vLLM tunes by hand. The recipe's one rule keeps it from being handed over whole."""
    with mock.patch.object(whole_model, "why_model_needs_stock", return_value="the test says so"):
        yield {"dynamic": {"+:no_such_layer": "fp8_channel"}}


@pytest.mark.parametrize("name", ["gptq_int4", "awq_int4_gemm", "ct_fp8_tensor_static", "ct_nvfp4", "modelopt_mixed"])
def test_handed_over_layers_have_stocks_methods_and_tensors(every_layer_goes_to_stock, name):
    (methods, tensors), (stocks_methods, stocks_tensors) = (
        tensors_as_loaded(CHECKPOINTS / name, recipe) for recipe in (every_layer_goes_to_stock, STOCK)
    )
    assert methods == stocks_methods and tensors.keys() == stocks_tensors.keys()
    for key, tensor in tensors.items():
        assert torch.equal(tensor.flatten().view(torch.uint8), stocks_tensors[key].flatten().view(torch.uint8)), key


def test_a_column_order_that_stock_would_ignore_is_refused(every_layer_goes_to_stock, tmp_path):
    def reorder(tensors):
        name = next(name for name in tensors if name.endswith("down_proj.g_idx"))
        tensors[name] = tensors[name].flip(0)

    with pytest.raises(CheckpointError, match=r"columns of .*down_proj are reordered"):
        tensors_as_loaded(
            edited_copy(CHECKPOINTS / "gptq_int4", tmp_path / "model", reorder), every_layer_goes_to_stock
        )


def test_a_layer_goes_to_stock_if_stock_picks_a_kernel_that_we_do_not_offer(tmp_path):
    folder, listed = write_config(tmp_path, QWEN, FP8_BLOCK), selector.KernelSelector.candidates
    with loaded(engine_config(folder)) as model:
        assert isinstance(model.model.layers[0].mlp.down_proj.quant_method, MixedqLinearMethod)
    config = engine_config(folder)
    with (
        mock.patch.object(selector.KernelSelector, "candidates", lambda *arguments: listed(*arguments)[1:]),
        mock.patch.object(build.logger, "info") as info,
        loaded(config) as model,
    ):
        method = model.model.layers[0].mlp.down_proj.quant_method
        logits_of(config, model)
    assert type(method) is Fp8LinearMethod and kernels_of(config)["model.layers.0.mlp.down_proj"] == "stock"
    assert f"stock's method in 8 layers: stock runs it on {type(method.fp8_linear).__name__}" in info.call_args.args[1]


def test_a_layer_that_stock_refuses_stays_with_us(every_layer_goes_to_stock, tmp_path):
    folder = write_config(tmp_path, QWEN, published.AWQ, intermediate_size=1040)
    with pytest.raises(ValueError), loaded(engine_config(folder, STOCK)):
        pass
    config = engine_config(folder, every_layer_goes_to_stock)
    with loaded(config):
        kernels = kernels_of(config)
    assert kernels["model.layers.0.mlp.down_proj"] == "triton" and kernels["model.layers.0.self_attn.o_proj"] == "stock"


@pytest.mark.parametrize(
    ("architecture", "quantization", "arguments", "name"),
    [
        (QWEN, INPUTS_WITH_ZERO_POINTS, {}, "compressed-tensors"),
        (QWEN, FP8_BLOCK, {"load_format": "sharded_state"}, "fp8"),
        ("Qwen3_5ForConditionalGeneration", FP8_BLOCK, {}, "fp8"),
    ],
)
def test_a_model_that_the_recipe_leaves_alone_goes_to_stock_whole(
    tmp_path, architecture, quantization, arguments, name
):
    folder = write_config(tmp_path, architecture, quantization)
    ours, stocks = (engine_config(folder, recipe, **arguments) for recipe in ({"ignore": ["lm_head"]}, STOCK))
    assert ours.model_config.quantization == name and type(ours.quant_config) is type(stocks.quant_config)
    assert ours.compilation_config.pass_config == stocks.compilation_config.pass_config


def test_metrics_say_that_stock_serves_a_whole_model_and_nothing_of_a_model_that_never_asked(tmp_path):
    folder, name = write_config(tmp_path, QWEN, INPUTS_WITH_ZERO_POINTS), 'a "name"\\\n'

    def published_for(recipe):
        asyncio.run(metrics.publish(SimpleNamespace(vllm_config=engine_config(folder, recipe, served_model_name=name))))
        return [one for family in REGISTRY.collect() for one in family.samples if one.name.startswith("mixedq:")]

    assert published_for(STOCK) == []
    (sample,) = published_for({"ignore": ['odd"}\\name']})
    assert (sample.name, sample.value) == ("mixedq:recipe_info", 1)
    assert re.fullmatch("[0-9a-f]{12}", sample.labels.pop("recipe_hash"))
    assert sample.labels == {"model_name": name, "served_by": "stock"}


def test_a_recipe_works_beside_layers_that_only_stock_reads(tmp_path):
    folder = write_config(tmp_path, QWEN, INPUTS_WITH_ZERO_POINTS, tie_word_embeddings=False)
    config = engine_config(folder, ON_THE_HEAD)
    with loaded(config) as model:
        logits_of(config, model)
    assert kernels_of(config) == {
        layer.name: layer.kernel for layer in explain(folder, ON_THE_HEAD, target="sm90").layers
    }
    assert (kernels_of(config)["lm_head"], kernels_of(config)["model.layers.1.mlp.down_proj"]) == ("cutlass", "stock")


def test_what_nobody_can_serve_is_refused_before_any_weight_loads(tmp_path):
    load_weights = mock.Mock()
    config = engine_config(write_config(tmp_path, QWEN, {"quant_method": "next-years"}))
    match = "stored as next-years. mixedq cannot load that.*nor can stock vLLM here: Unknown quantization method"
    with pytest.raises(UnsupportedError, match=match), loaded(config, load_weights):
        pass
    assert not load_weights.called


def test_a_model_that_demands_its_own_config_is_refused_by_name():
    with pytest.raises(UnsupportedError, match=r"Inkling2ForConditionalGeneration only with .* Drop --quantization"):
        whole_model.refuse_models_that_demand_their_own_config(
            mock.Mock(architectures=["Inkling2ForConditionalGeneration"])
        )


def test_the_config_answers_for_stocks_in_every_process(tmp_path):
    config = pickle.loads(pickle.dumps(engine_config(write_config(tmp_path, QWEN, FP8_BLOCK)).quant_config))
    assert isinstance(config, Fp8Config) and config.weight_block_size == [128, 128] and config.get_name() == "mixedq"
    twin = copy.copy(config)
    twin.ignored_layers = ["the twin's"]
    assert twin.stock.ignored_layers == ["the twin's"] != config.ignored_layers


def test_16_bit_layers_have_methods_of_exactly_vllms_classes(tmp_path):
    with loaded(engine_config(write_config(tmp_path, QWEN, None), {"ignore": ["o_proj"]})) as model:
        assert type(model.model.layers[0].self_attn.o_proj.quant_method) is UnquantizedLinearMethod
        assert type(model.lm_head.quant_method) is UnquantizedEmbeddingMethod


@pytest.mark.parametrize("rule", ["+:.*down_proj", r"+:.*\.wk"])
def test_the_fp8_tensors_of_a_sparse_attentions_indexer_load(tmp_path, rule):
    def load_weights(model):
        name = "model.layers.0.self_attn.indexer.wk"
        weight, scales = torch.empty(128, 512, dtype=torch.float8_e4m3fn), torch.empty(1, 4, dtype=torch.float32)
        model.load_weights([(f"{name}.weight", weight), (f"{name}.weight_scale_inv", scales)])

    folder = write_config(tmp_path, "DeepseekV32ForCausalLM", FP8_BLOCK, num_hidden_layers=1)
    config = engine_config(folder, {"dynamic": {rule: "int8_channel"}})
    with loaded(config, load_weights) as model:
        assert model.model.layers[0].self_attn.indexer.wk.weight.dtype == torch.bfloat16
    assert all(method.is_installed for method in config.quant_config.build.methods)


def test_a_rule_cannot_take_away_the_weight_that_a_model_multiplies_by(tmp_path):
    config = engine_config(
        write_config(tmp_path, "DeepseekV4ForCausalLM", FP8_BLOCK_UE8M0), {"dynamic": {"+:.*wo_a": "int8_channel"}}
    )
    with loaded(config) as model:
        logits_of(config, model)
        assert model.model.layers[0].attn.wo_a.weight.dtype == torch.bfloat16
    assert any("no rule applies to wo_a" in warning for warning in config.quant_config.build.warnings())


@pytest.mark.parametrize(
    ("quantization", "kernel"),
    [
        (FP8_STATIC, "auto"),
        (FP8_STATIC, "triton"),
        (FP8_BLOCK, "auto"),
        (FP8_BLOCK, "marlin"),
        (published.NVFP4, "auto"),
    ],
)
def test_load_balancing_finds_a_row_for_each_expert_in_every_parameter(tmp_path, quantization, kernel):
    recipe = {"kernel": kernel} | ({"input": "none"} if kernel == "marlin" else {})
    with loaded(engine_config(write_config(tmp_path, QWEN_MOE, quantization, num_hidden_layers=1), recipe)) as model:
        rows = model.model.layers[0].mlp.experts.get_expert_weights()
    assert {len(tensor) for tensor in rows} == {8} and sum(tensor.nbytes for tensor in rows) > 8 * 3 * 256 * 512 // 2


def test_load_balancing_over_layers_that_differ_is_refused(tmp_path):
    config = engine_config(write_config(tmp_path, QWEN_MOE, None), {"dynamic": {r"+:.*layers\.1\.": "int4_g128"}})

    def balance(model):
        for layer in model.model.layers:
            layer.mlp.experts.moe_config.moe_parallel_config.enable_eplb = True
        review(config.quant_config.build, model)

    with (
        pytest.raises(RecipeError, match=r"layers.0.mlp.experts is fp8_block .*layers.1.mlp.experts is int4_g128"),
        loaded(config, balance),
    ):
        pass
