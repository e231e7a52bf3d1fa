"""On a GPU, compiled and with CUDA graphs, mixedq is as near to a checkpoint's exact logprobs as stock vLLM is.

Speed is reported, and not judged.
"""

from pathlib import Path

import pytest

from tests.gpu import checkpoints
from tests.gpu.checkpoints import ODD_WIDTHS, compressed_tensors
from tests.gpu.observing import BATCHES, exact_logprobs, observe

pytestmark = pytest.mark.timeout(1800)

# Stock may keep 16-bit inputs where we quantize them. On a CPU, quantizing them gave such models a KL of 4e-3, 7e-4
# and 5e-2, and bfloat16 alone 1.3e-4. One token's INT8 scale gets coarser as a model gets wider.
FP8_INPUTS, INT8_INPUTS, FP4_INPUTS = 8e-3, 2e-3, 0.1
# Each format's writer, and the KL that its inputs may explain.
FORMATS = {
    "fp8_block": (checkpoints.native_fp8, FP8_INPUTS),
    "gptq": (checkpoints.gptq, 0),
    "awq": (checkpoints.awq, 0),
    "ct_fp8_dynamic": (compressed_tensors("fp8_channel"), FP8_INPUTS),
    "ct_w8a8": (compressed_tensors({"weight": "int8_channel", "input": "int8_token"}), INT8_INPUTS),
    "ct_w4a16": (compressed_tensors("int4_g128"), 0),
    "ct_nvfp4": (compressed_tensors({"weight": "nvfp4", "input": "nvfp4"}, has_input_scales=True), FP4_INPUTS),
    # mixedq quantizes the 16-bit model as it loads, and stock serves the export of the same recipe.
    "online_odd_widths": (compressed_tensors(ODD_WIDTHS), 0),
}
# KL goes with the square of an error, so this allows about 1.4 times stock's.
TIMES_STOCKS_KL = 2
# Past this, stock itself is far from the reference, and matching it would prove nothing.
MOST_KL_OF_16_BITS = 6e-4


def kl(exact, logprobs):
    """Return the median over positions, since a router's near tie sends a few tokens to other experts."""
    assert logprobs.shape == exact.shape and logprobs.isfinite().all()
    exact, logprobs = exact.double().log_softmax(-1), logprobs.double().log_softmax(-1)
    return float((exact.exp() * (exact - logprobs)).sum(-1).median())


def too_far(exact, stock, ours, allowance):
    """Return each way of running in which `ours` is further from `exact` than stock or quantized inputs explain."""
    pairs = {name: (kl(exact[name], stock[name]), kl(exact[name], ours[name])) for name in exact}
    return {name: pair for name, pair in pairs.items() if pair[1] > max(TIMES_STOCKS_KL * pair[0], allowance)}


@pytest.fixture(scope="session", params=["dense", "experts"])
def source(request, tmp_path_factory, is_rehearsal):
    folder = tmp_path_factory.mktemp(request.param) / "model"
    return Path(checkpoints.write_16_bit(folder, has_experts=request.param == "experts", is_tiny=is_rehearsal))


@pytest.mark.parametrize("name", FORMATS)
def test_mixedq_is_as_exact_as_stock(source, name, tmp_path, is_rehearsal, add_row, request):
    write, allowance = FORMATS[name]
    checkpoint = write(source, tmp_path / "quantized")
    reference = checkpoints.in_transformers(checkpoint)
    exact, num_tokens = exact_logprobs(reference), 2 if is_rehearsal else 128
    if is_rehearsal:
        # Stock's quantized kernels all need a GPU, so here it serves the same values in 16 bits.
        stock = observe(checkpoints.dequantized(checkpoint, source, tmp_path / "plain"), num_tokens)
    else:
        stock = observe(checkpoint, num_tokens)
    if name == "online_odd_widths":
        ours = observe(source, num_tokens, quantization="mixedq", hf_overrides={"mixedq": ODD_WIDTHS})
    else:
        ours = observe(checkpoint, num_tokens, quantization="mixedq")

    worst = [max(kl(exact[way], engine.logprobs[way]) for way in exact) for engine in (ours, stock)]
    ratios = zip(BATCHES, ours.tokens_a_second, stock.tokens_a_second, strict=True)
    speeds = ", ".join(f"{mine / theirs:.2f}x at {batch}" for batch, mine, theirs in ratios)
    kernels = " ".join(sorted(ours.kernels))
    add_row(f"{request.node.callspec.id:27}KL {worst[0]:.1e}, stock's {worst[1]:.1e}; tokens/s {speeds}; on {kernels}")

    assert worst[1] <= max(MOST_KL_OF_16_BITS, allowance), "stock is far from the reference"
    assert not too_far(exact, stock.logprobs, ours.logprobs, allowance)
    assert ours.kernels and "reference" not in ours.kernels, "a layer has no kernel that passed its check"
    if not is_rehearsal:
        assert stock.is_compiled and stock.num_graphs and ours.is_compiled and ours.num_graphs
    if not allowance:
        reference.model.layers[0].self_attn.o_proj.weight.data *= 1.1
        assert too_far(exact, stock.logprobs, exact_logprobs(reference), 0), "the bound would miss a wrong scale"
