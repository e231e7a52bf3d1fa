"""Holds `schemes/vllm_kernels.py` to vLLM's own choice. `test_cuda_platform.py` runs this file for each PRETEND_SM."""

# ruff: noqa: E402
import os

import pytest

from tests.support.pretend_gpu import pretend

SM = int(os.environ["PRETEND_SM"])
pretend(SM)

import vllm
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.quantization import get_quantization_config

from tests.support.pretend_engine import DTYPE, pretend_autotune
from tests.support.pretend_experts import HIDDEN, made_up_experts
from tests.support.pretend_stock import built, compressed_tensors, kernel_class_of, stock_config, write_config
from vllm_mixedq.engine.kernels.stock.linear import bare_config, stock_candidates
from vllm_mixedq.engine.kernels.stock.moe import stock_expert_candidates
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.schemes.fallback import choose_input, why_not_native
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.targets import gpu
from vllm_mixedq.schemes.vllm_kernels import COMPRESSED_TENSORS, GemmSpec, adapted_kernel, stock_choice

INPUTS = {
    "fp8_block": ("fp8_g128", "none"),
    "fp8_channel": ("fp8_token", "fp8_static", "none"),
    "fp8_tensor": ("fp8_static", "fp8_token"),
    "fp8_g32": ("none",),
    "int8_channel": ("int8_token", "int8_static", "none"),
    "int8_tensor": ("int8_token",),
    "int4_g128": ("none", "fp8_token", "int8_token"),
    "int4_g64": ("fp8_token",),
    **dict.fromkeys(("int4_g32", "int4_g16", "int4_g128_zp", "int4_g32_zp", "int8_g32", "int8_g128_zp"), ("none",)),
    **dict.fromkeys(("int2_g64", "int3_channel", "int5_g128_zp", "int7_g32"), ("none",)),
    **{name: (name, "none") for name in ("mxfp8", "mxfp4", "nvfp4")},
}
PAIRS = [(weight, input) for weight, inputs in INPUTS.items() for input in inputs]
# The table follows the newest release.
IS_OLDER_RELEASE = vllm.__version__ < "0.36"
# By a word of the class's name. The first that fits wins.
WORDS = {"deepgemm": "deep_gemm", "flashinfer": "flashinfer", "trtllm": "flashinfer"}
WORDS |= {word: word for word in ("cutlass", "marlin", "machete", "humming")} | {"triton": "vllm"}

pytestmark = pytest.mark.parametrize("is_grouped", [False, True], ids=["dense", "experts"])


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    with pretend_autotune():
        folders = (
            write_config(tmp_path_factory.mktemp(kind), compressed_tensors("int4_g128"), kind)
            for kind in ("qwen3", "qwen3_moe")
        )
        yield [stock_config(folder) for folder in folders]


def stocks_class(config, weight, input, is_grouped):
    """Return the class of the kernel that stock vLLM picks for a compressed-tensors checkpoint, or None."""
    quantization = compressed_tensors(weight, input)
    quantization["ignore"] += ["re:.*self_attn"]
    try:
        config.quant_config = get_quantization_config(COMPRESSED_TENSORS).from_config(quantization)
        with built(config) as model:
            mlp = model.model.layers[0].mlp
            return kernel_class_of(mlp.experts.routed_experts if is_grouped else mlp.down_proj)
    except (ValueError, RuntimeError, AssertionError, AttributeError):
        return None


def candidates_for(need):
    weight, input = need.weight, need.input
    facts = {"source": need.source, "allows_16_bit_input": need.allows_16_bit_input}
    facts["has_input_scale"] = bool(need.source and input and (input.static or input.global_scale))
    facts["num_global_scales"] = weight.global_scale * (1 if need.source else 2)
    with set_current_vllm_config(bare_config(DTYPE)):
        if need.is_grouped:
            return stock_expert_candidates(made_up_experts(weight, input, **facts), None)[0]
        case = GemmCase(
            weight=weight,
            input=input,
            target=gpu(SM),
            dtype=DTYPE,
            rows=HIDDEN,
            cols=HIDDEN,
            block=weight.block_shape(HIDDEN, HIDDEN),
            **facts,
        )
        return stock_candidates(case)[0]


@pytest.mark.parametrize(("weight", "input"), PAIRS)
def test_the_table_names_stocks_kernel_and_says_if_the_adapter_takes_it(configs, weight, input, is_grouped):
    if IS_OLDER_RELEASE and is_grouped and weight == "mxfp4":
        pytest.skip("its compressed-tensors method for MXFP4 experts had a list of kernels of its own")
    theirs = stocks_class(configs[is_grouped], weight, input, is_grouped)
    if (weight, input) == ("int4_g128", "fp8_token") and SM < 89:
        theirs = None  # it picks Humming for experts, which then refuses FP8 inputs as the weights load
    need = GemmSpec(parse_weight(weight), parse_input(input), is_grouped=is_grouped, source=COMPRESSED_TENSORS)
    choice = stock_choice(need, gpu(SM))
    assert (theirs is not None) == (choice is not None and choice.loads_export), theirs
    if theirs is None:
        return
    assert choice.kernel == next(kernel for word, kernel in WORDS.items() if word in theirs.__name__.lower()), theirs
    # The engine asks with the input that the card can run.
    native, _ = choose_input(need.weight, [need.input, None], gpu(SM))
    need = need._replace(input=native, allows_16_bit_input=True)
    choice = stock_choice(need, gpu(SM))
    if not choice.why_not_adapted and not choice.why_declined:
        first = candidates_for(need)[0]
        assert (first.name, first.kernel) == (theirs.__name__, choice.kernel)
        assert choice.keeps_16_bit_input == (first.keeps_16_bit_input or native is None)


@pytest.mark.parametrize("source", [None, COMPRESSED_TENSORS])
@pytest.mark.parametrize("allows_16_bit_input", [False, True])
def test_the_table_foresees_the_adapters_first_kernel(configs, source, allows_16_bit_input, is_grouped):
    differences = []
    for weight, input in [*PAIRS, ("fp8_block_ue8m0", "fp8_g128"), ("fp8_64x64", "fp8_g64"), ("int8_g16", "none")]:
        need = GemmSpec(parse_weight(weight), parse_input(input), HIDDEN, is_grouped)
        need = need._replace(source=source, allows_16_bit_input=allows_16_bit_input)
        if why_not_native(need.weight, need.input, gpu(SM)) or (input.endswith("static") and source is None):
            continue
        foreseen, first = adapted_kernel(need, gpu(SM)), next((one.kernel for one in candidates_for(need)), None)
        # The older release has no FlashInfer kernel for dense block FP8.
        is_newer = (weight, foreseen, first) == ("fp8_block", "flashinfer", "cutlass") and IS_OLDER_RELEASE
        if foreseen != first and not is_newer:
            differences.append((weight, input, foreseen, first))
    assert differences == []
