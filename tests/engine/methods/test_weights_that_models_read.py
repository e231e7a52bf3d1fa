"""Models that compute with a layer's weight themselves, or build a quantized layer in 16 bits."""

import pytest
import torch
from safetensors.torch import load_file
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

from tests.support.architectures import write_architecture
from tests.support.engines import prompt_logprobs
from tests.support.mixedq import as_fp8_checkpoint, edited_copy, serve
from tests.support.models import random_token_ids, write_model
from vllm_mixedq import CheckpointError, UnsupportedError
from vllm_mixedq.engine.methods.base import WeightPlaceholder

TOKENS = random_token_ids(16)
ROUTER = "model.layers.1.block_sparse_moe.gate"


@pytest.mark.parametrize("input_scale", [0.001, 0.0295])
def test_mlas_absorbed_weights_are_not_scaled_by_a_static_input_scale(tmp_path, input_scale):
    def gain(model):
        layer = model.model.layers[0].self_attn.kv_b_proj
        recovered, weight = (
            get_and_maybe_dequant_weights(layer, torch.bfloat16),
            layer.quant_method.dequantize_weight(layer),
        )
        return float(recovered.float().norm() / weight.norm())

    source = write_architecture(tmp_path / "source", "deepseek_v3", first_k_dense_replace=2, q_lora_rank=None)
    folder = as_fp8_checkpoint(source, tmp_path / "fp8", input_scale=input_scale)
    with serve(folder, {"target": "sm90"}) as llm:
        assert llm.apply_model(gain) == [pytest.approx(1, abs=0.002)]


@pytest.fixture(scope="module")
def with_an_fp8_router(tmp_path_factory):
    """vLLM builds Mixtral's router with no quantization config."""

    def quantize(tensors):
        scale = tensors[f"{ROUTER}.weight"].float().abs().max() / 448
        tensors[f"{ROUTER}.weight"] = (tensors[f"{ROUTER}.weight"] / scale).to(torch.float8_e4m3fn)
        tensors[f"{ROUTER}.weight_scale"] = scale

    root = tmp_path_factory.mktemp("mixtral")
    source = write_model(root / "source", "mixtral", num_local_experts=4, num_experts_per_tok=2)
    return edited_copy(as_fp8_checkpoint(source, root / "fp8"), root / "router", quantize)


def test_a_quantized_layer_that_the_model_builds_in_16_bits_is_dequantized(with_an_fp8_router):
    tensors = load_file(with_an_fp8_router / "model.safetensors")
    expected = (tensors[f"{ROUTER}.weight"].float() * tensors[f"{ROUTER}.weight_scale"]).bfloat16()
    with serve(with_an_fp8_router) as llm:
        before = prompt_logprobs(llm, TOKENS)
        assert torch.equal(llm.apply_model(lambda model: model.get_submodule(ROUTER).weight.data.clone())[0], expected)
        llm.apply_model(lambda model: model.get_submodule(ROUTER).weight.data.zero_())
        llm.collective_rpc("reload_weights")
        assert torch.equal(prompt_logprobs(llm, TOKENS), before)


def test_such_a_layer_needs_its_scale(with_an_fp8_router, tmp_path):
    folder = edited_copy(with_an_fp8_router, tmp_path / "model", lambda tensors: tensors.pop(f"{ROUTER}.weight_scale"))
    with pytest.raises(CheckpointError, match=r"gate\.weight_scale' is missing"), serve(folder):
        pass


def test_computing_with_a_quantized_layers_weight_names_the_layer_and_the_fix(qwen):
    def compute(model):
        weight = model.model.layers[0].mlp.down_proj.weight
        assert isinstance(weight, WeightPlaceholder)
        sizes = torch.compile(lambda x: x.to(weight.device) + weight.numel(), backend="eager", fullgraph=True)
        assert sizes(torch.ones(1)) == 1
        for use in (lambda: torch.nn.functional.linear(torch.ones(1, 0), weight), lambda: weight[1:], weight.float):
            with pytest.raises(UnsupportedError, match=r"layers.0.mlp.down_proj itself.*`ignore: \[down_proj\]`"):
                use()

    with serve(qwen) as llm:
        llm.apply_model(compute)
