"""An adapter adds B·A·x to a quantized layer, where x is the input before any quantization."""

import pytest
import torch

from tests.support.adapters import merge, write_adapter
from tests.support.architectures import FP8_CHANNEL, HALF_TOLERANCE, round_to_fp8, write_architecture
from tests.support.batches import generate_batch, mean_error
from tests.support.mixedq import fp8_rounded, serve
from tests.support.mixing import in_one_launch
from tests.support.models import load_reference
from vllm_mixedq.errors import UnsupportedError

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "dtype": "float16"}


@pytest.mark.parametrize(
    ("model_type", "ignored"), [("qwen3", []), ("llama", []), ("qwen3_moe", []), ("qwen3_moe", ["experts"])], ids=str
)
def test_two_adapters_and_none_share_a_batch(tmp_path, model_type, ignored):
    folder = write_architecture(tmp_path / "model", model_type)
    adapters = [write_adapter(folder, tmp_path / f"adapter{seed}", seed) for seed in range(2)] + [(None, {})]
    with serve(folder, FP8_CHANNEL | {"ignore": ignored}, **LORA) as llm:
        requests = [request for request, _ in adapters]
        outputs = generate_batch(llm, [30, 40, 35], lora_request=requests, prompt_logprobs=0)
    references = [merge(round_to_fp8(load_reference(folder), ignored), deltas) for _, deltas in adapters]
    for number, output in enumerate(outputs):
        assert mean_error([output], references[number]) < HALF_TOLERANCE
        assert mean_error([output], references[number - 1]) > 10 * HALF_TOLERANCE


def test_an_adapter_and_sleep_on_parts_that_share_a_launch(tmp_path):
    folder = write_architecture(tmp_path / "model", "qwen3_moe")
    request, deltas = write_adapter(folder, tmp_path / "adapter", 0)
    recipe = {"weight": "int8_g32", "fused": "split", "dynamic": {r"+:.*(k_proj|experts\.1\.)": "int7_g32_zp"}}
    with serve(folder, recipe | {"kernel": "reference"}, enable_sleep_mode=True, **LORA) as llm:
        assert all(llm.apply_model(in_one_launch))
        llm.sleep()
        llm.wake_up()
        outputs = generate_batch(llm, [30, 30], lora_request=[request, None], prompt_logprobs=0)
    # These are not rounded, so the bound allows for 7 bits.
    references = merge(load_reference(folder), deltas), load_reference(folder)
    for number, output in enumerate(outputs):
        assert mean_error([output], references[number]) < 0.04 < mean_error([output], references[number - 1]) / 10


def test_with_the_lora_kernels_of_vllms_cpu_build_experts_must_be_left_out(tmp_path, monkeypatch):
    wrapper = "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"
    monkeypatch.setattr("vllm_mixedq.host.platform.HostPlatform.get_punica_wrapper", staticmethod(lambda: wrapper))
    folder = write_architecture(tmp_path, "qwen3_moe")
    with pytest.raises(UnsupportedError, match="--lora-target-modules"), serve(folder, FP8_CHANNEL, **LORA):
        pass
    with serve(folder, FP8_CHANNEL, lora_target_modules=["qkv_proj", "o_proj"], **LORA) as llm:
        outputs = generate_batch(llm, [30], prompt_logprobs=0)
    assert mean_error(outputs, round_to_fp8(load_reference(folder))) < HALF_TOLERANCE


def first_call(llm, name, request):
    """The module, and its arguments and result on a prompt."""
    (module,) = llm.apply_model(lambda model: model.get_submodule(name))
    calls = []
    with module.register_forward_hook(lambda _, arguments, result: calls.append((*arguments, result))):
        generate_batch(llm, [40], max_tokens=1, lora_request=request)
    return module, *calls[0]


def relative_error(actual, expected):
    return (actual.float() - expected).norm() / expected.norm()


def test_a_layer_that_quantizes_its_input_gives_the_adapter_the_original(qwen, tmp_path):
    name = "model.layers.0.mlp.down_proj"
    request, deltas = write_adapter(qwen, tmp_path / "adapter", 0)
    with serve(qwen, FP8_CHANNEL | {"target": "sm90"}, **LORA) as llm:
        _, x, (output, _) = first_call(llm, name, request)
    weight = round_to_fp8(load_reference(qwen)).get_submodule(name).weight
    rounded = fp8_rounded(x, 1, x.shape[1])
    assert relative_error(output, rounded @ weight.T + x.float() @ deltas[name].T) < 0.002
    assert relative_error(output, rounded @ (weight + deltas[name]).T) > 0.006
    assert relative_error(output, x.float() @ (weight + deltas[name]).T) > 0.006


@torch.no_grad()
def test_experts_that_quantize_their_inputs_give_the_adapter_the_originals(tmp_path):
    folder, name = write_architecture(tmp_path / "model", "qwen3_moe"), "model.layers.0.mlp"
    request, deltas = write_adapter(folder, tmp_path / "adapter", 0)
    with serve(folder, FP8_CHANNEL | {"target": "sm90"}, **LORA) as llm:
        _, x, output = first_call(llm, name, request)
    block = round_to_fp8(load_reference(folder)).get_submodule(name)
    _, shares, choices = block.gate(x.float())

    def rounded(x):
        return fp8_rounded(x, 1, x.shape[1])

    def expected(adapter_input):
        total = 0
        for number, (gate_up, down) in enumerate(zip(block.experts.gate_up_proj, block.experts.down_proj, strict=True)):

            def project(x, weight, leaf, expert=f"{name}.experts.{number}"):
                return (rounded(x) @ weight.T + adapter_input(x) @ deltas[f"{expert}.{leaf}_proj"].T).half()

            gate, up = gate_up.chunk(2)
            hidden = torch.nn.functional.silu(project(x, gate, "gate")) * project(x, up, "up")
            total += project(hidden, down, "down") * (shares * (choices == number)).sum(1, keepdim=True)
        return total

    assert relative_error(output, expected(torch.Tensor.float)) < 0.01
    assert relative_error(output, expected(rounded)) > 0.02
